"""An installed environment, as a job on this host would meet it."""

import json
import re
import sys
from collections.abc import Iterator, Mapping
from pathlib import Path

from rocm_jax_install.base import process
from rocm_jax_install.base.errors import Failure
from rocm_jax_install.env.activation import inside
from rocm_jax_install.host import site_rocm
from rocm_jax_install.host.preflight import Finding
from rocm_jax_install.manifests.record import Installed
from rocm_jax_install.python import site
from rocm_jax_install.state.prefix import Generation

_PRINT_VARIABLES = "import json, os; print(json.dumps(dict(os.environ)))"
_PLUGIN = re.compile(r"jax-rocm\d+-(plugin|pjrt)")
_RESTORE = "`rocm-jax-install all` restores the release's packages."


def job_variables(generation: Generation, shell: Mapping[str, str]) -> dict[str, str]:
    """The variables after env.sh. A shell that has sourced it stays as it is, with any later damage."""
    if shell.get("VIRTUAL_ENV") == str(generation.venv) and "_RJI_NAMES" in shell:
        return dict(shell)
    command = inside(generation.env_script, [sys.executable, "-I", "-S", "-c", _PRINT_VARIABLES])
    try:
        output = "".join(process.output_of(command, env=shell, timeout=60))
        variables: dict[str, str] = json.loads(output[output.index('{"') :])
    except (Failure, ValueError) as error:
        details = error.details[1:] if isinstance(error, Failure) else []
        hint = "`rocm-jax-install audit` says whether it was changed, and how to restore it."
        raise Failure(f"{generation.env_script} cannot be sourced", details=details, hint=hint) from None
    return variables


def check_place(generation: Generation, record: Installed) -> Iterator[Finding]:
    fix = "`rocm-jax-install all` makes a new generation from the store."
    if Path(record.prefix).resolve() != generation.prefix.path.resolve():
        evidence = (f"it was installed at {record.prefix}",)
        yield Finding(
            "error", "The prefix was moved, or has another path on this node", fix, evidence=evidence
        )
    elif not generation.python.exists():
        evidence = (f"{generation.python} leads to {generation.python.resolve()}, which does not exist",)
        yield Finding("error", "The environment's Python is missing on this node", fix, evidence=evidence)


def check_site_rocm(record: Installed) -> Iterator[Finding]:
    if change := site_rocm.change_since(record):
        fix = "`rocm-jax-install all` goes on with the ROCm that is there now."
        yield Finding("error" if change.breaks_it else "warning", change.message, fix)
    site = site_rocm.of_record(record)
    if site and (lacking := site.lacks_kernels("rocblas", record.arch)):
        message = f"The site's rocBLAS has no kernels for {', '.join(lacking)}"
        yield Finding(
            "warning", message, "Name a ROCm that was built for it: `rocm-jax-install all --rocm DIR`."
        )


def check_verified(record: Installed) -> Iterator[Finding]:
    if record.verification.status != "passed":
        yield Finding(
            "warning",
            "Verification failed"
            if record.verification.status == "failed"
            else "The environment is unverified",
            "Run `rocm-jax-install verify` on a node like those that will train.",
            evidence=(record.verification.reason or "no kernel has run",),
        )


def _release_of(version: str) -> str:
    """0.11.0 for 0.11.0.post1 and 0.11.0+rocm10.0.0."""
    return ".".join(re.findall(r"\d+", version.partition("+")[0])[:3])


def check_packages(generation: Generation, record: Installed, env: Mapping[str, str]) -> Iterator[Finding]:
    versions = {each.name: each.version for each in site.distributions(generation.site_packages)}
    family = {n: v for n, v in versions.items() if n in ("jax", "jaxlib") or _PLUGIN.fullmatch(n)}
    evidence = (", ".join(f"{name} {version}" for name, version in family.items()) or "none is installed",)
    wanted = [p.name for p in record.packages if p.name in ("jax", "jaxlib") or _PLUGIN.fullmatch(p.name)]
    if removed := [name for name in wanted if name not in family]:
        message = f"{' and '.join(removed)} must be installed for JAX to use this host's devices"
        yield Finding("error", message, _RESTORE, evidence=evidence)
    elif len(set(map(_release_of, family.values()))) > 1:
        yield Finding(
            "error", "jax, jaxlib and the plugin are not of one version", _RESTORE, evidence=evidence
        )
    elif len({name.rpartition("-")[0] for name in family if _PLUGIN.fullmatch(name)}) > 1:
        fix = "Remove the other ROCm's pair with `pip uninstall`."
        yield Finding("error", "The plugins of two ROCm versions are installed", fix, evidence=evidence)
    if changes := tuple(site.drift(generation.site_packages, record)):
        yield Finding("warning", "Packages have changed since the install", _RESTORE, evidence=changes[:8])
    folders = filter(None, env.get("PYTHONPATH", "").split(":"))
    shadows = [
        str(Path(folder, name))
        for folder in folders
        for name in ("jax", "jaxlib", "transformer_engine", "tensorflow", "flax")
        if Path(folder, name, "__init__.py").exists() and Path(folder).resolve() != generation.site_packages
    ]
    if shadows:
        message = "PYTHONPATH puts other packages before the environment's"
        yield Finding("warning", message, "unset PYTHONPATH", evidence=tuple(shadows))
