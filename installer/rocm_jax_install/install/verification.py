"""Runs the probe in a generation, from a clean shell that sourced its env.sh, under a time limit."""

import json
import os
import time
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from rocm_jax_install.base import files, process
from rocm_jax_install.base.console import Step
from rocm_jax_install.base.errors import Failure
from rocm_jax_install.env.activation import inside
from rocm_jax_install.env.shells import source_command
from rocm_jax_install.host import gpu_models, gpus, resources, site_rocm
from rocm_jax_install.manifests.record import Check, Installed, Status, Verification
from rocm_jax_install.python import site
from rocm_jax_install.state.prefix import Generation

PROBE = Path(__file__).parent.parent / "env/probe"
# Two, so that the all-reduce has something to do.
CPU_DEVICES = 2
_RCCL = "rocm/lib/librccl.so.1"


def devices(record: Installed, environ: Mapping[str, str]) -> tuple[list[str], str | None]:
    """The architecture of each device that kernels could run on here, or none and the reason."""
    if "jax" not in record.stages:
        return [], "jax is not installed"
    if record.platform == "cpu":
        return ["cpu"] * CPU_DEVICES, None
    usable, reason = gpus.usable(gpus.detect(environ), environ)
    if others := sorted({gpu.arch for gpu in usable} - set(record.arch)):
        return (
            [],
            f"this machine's GPUs are {', '.join(others)}, and the install is for {', '.join(record.arch)}",
        )
    return [gpu.arch for gpu in usable], reason


def is_due(record: Installed, environ: Mapping[str, str]) -> bool:
    """Whether verifying on this host could complete an unverified record."""
    status = record.verification.status
    never_tried = record.verification.time is None
    return status == "failed" or (
        status == "unverified" and (never_tried or bool(devices(record, environ)[0]))
    )


def compile_target(arch: str) -> dict[str, object] | None:
    """The figures of the model with the most compute units."""
    models = [each for each in gpu_models.MODELS if each.arch == arch and each.compute_units]
    if not models:
        return None
    model = max(models, key=lambda each: each.compute_units or 0)
    return {"arch": arch, "compute_units": model.compute_units, "memory_gib": model.memory_gib}


def without_fp8(record: Installed) -> list[str]:
    """The targets that have no fp8, or for which the site's ROCm has no kernels."""
    site = site_rocm.of_record(record)
    lacking = site.lacks_kernels("hipblaslt", record.arch) if site else []
    return [arch for arch in record.arch if arch in lacking or not gpu_models.has_fp8(arch)]


def has_transformer_engine(record: Installed, arch: str) -> bool:
    """It is built only for those of the targets that it supports."""
    state = record.stages.get("te")
    return state is not None and arch in state.settings.get("targets", arch).split(";")


def _rocm_roots(generation: Generation) -> list[str]:
    # ROCm from wheels is spread over several packages.
    if generation.rocm.resolve().is_relative_to(generation.venv):
        return [str(generation.site_packages)]
    return list(map(str, site_rocm.real_folders(generation.rocm)))


def probe_spec(generation: Generation, record: Installed, arch: list[str], *, train: bool) -> dict[str, Any]:
    on_rocm = record.platform == "rocm" and "jax" in record.stages
    to_compile_for = record.arch if on_rocm and not arch else []
    return {
        "platform": record.platform,
        "compute": bool(arch),
        "devices": len(arch) or None,
        "arch": arch if on_rocm else [],
        "compile_for": list(filter(None, map(compile_target, to_compile_for))),
        "without_fp8": without_fp8(record),
        "imports": record.imports,
        "commands": {
            name: each.command for name, each in record.checks.items() if arch or not each.needs_gpu
        },
        "tensorflow_from_source": "tf_source" in record.stages,
        "rocm_roots": _rocm_roots(generation) if on_rocm else [],
        "rccl": str(generation.path / _RCCL) if on_rocm and _RCCL in record.files else None,
        "transformer_engine": "te" in record.stages
        and all(has_transformer_engine(record, each) for each in arch),
        "train": train,
        "distributed": None,
    }


def clean_shell(record: Installed, folder: Path, environ: Mapping[str, str]) -> dict[str, str]:
    """Of the user's variables, only the scheduler's choice of GPUs is kept."""
    env = {name: environ[name] for name in gpus.VISIBILITY_VARIABLES if name in environ}
    env |= {
        "PATH": "/usr/local/bin:/usr/bin:/bin",
        "LANG": "C.UTF-8",
        "HOME": str(folder),
        "TMPDIR": str(folder),
    }
    env |= {"DECOUPLE_GCLOUD": "TRUE", "XLA_PYTHON_CLIENT_PREALLOCATE": "false"}
    return env | ({"JAX_NUM_CPU_DEVICES": str(CPU_DEVICES)} if record.platform == "cpu" else {})


def read_checks(results: str, ending: str) -> list[Check]:
    """The probe's checks. If it did not finish, the check that it was in fails, for the reason `ending`."""
    checks, running, finished = [], "probe", False
    for line in results.splitlines():
        try:
            event = json.loads(line)
        except ValueError:
            continue
        running, finished = event.get("started", running), event.get("finished", finished)
        checks += [Check.model_validate(event)] if "status" in event else []
    return (
        checks if finished else [*checks, Check(name=running, status="failed", detail=f"the probe {ending}")]
    )


def conclude(checks: list[Check], platform: str, obstacle: str | None) -> Verification:
    busy = next((each.detail for each in checks if (each.name, each.status) == ("compute", "skipped")), None)
    failed = [check for check in checks if check.status == "failed"]
    reason = f"{failed[0].name}: {failed[0].detail}" if failed else obstacle or busy
    status: Status = "failed" if failed else "unverified" if reason else "passed"
    now = time.strftime("%Y-%m-%dT%H:%M:%SZ", time.gmtime())
    return Verification(
        status=status, platform=platform, reason=reason, host=os.uname().nodename, time=now, checks=checks
    )


def verify(
    generation: Generation,
    record: Installed,
    environ: Mapping[str, str],
    scratch: Path,
    step: Step,
    *,
    train: bool,
    timeout: int,
    owner: str = "",
) -> Verification:
    arch, obstacle = devices(record, environ)
    folder = files.temporary_name(scratch / "verify")
    folder.mkdir()
    try:
        spec, results = folder / "spec.json", folder / "results.jsonl"
        asked = probe_spec(generation, record, arch, train=train)
        spec.write_text(json.dumps({**asked, "imports_at_once": resources.jobs_that_fit()}))
        results.touch()
        finished = process.run(
            inside(generation.env_script, [str(generation.python), str(PROBE), str(spec), str(results)]),
            env={**clean_shell(record, folder, environ), process.OWNER_VARIABLE: owner},
            cwd=folder,
            step=step,
            timeout=timeout,
            check=False,
        )
        ending = (
            f"did not finish within {timeout} s (--verify-timeout)"
            if finished.timed_out
            else finished.outcome
        )
        checks = read_checks(results.read_text(), ending)
    finally:
        files.remove(folder)
    for check in checks:
        step.log(f"{check.status}: {check.name}: {check.detail}")
    return with_drift(conclude(checks, record.platform, obstacle), generation, record)


def with_drift(result: Verification, generation: Generation, record: Installed) -> Verification:
    return result.model_copy(update={"drift": list(site.drift(generation.site_packages, record))})


def with_result(record: Installed, result: Verification) -> Installed:
    """A result from a node without GPUs does not replace one from a node with them."""
    earlier = record.verification
    computed = any(check.name == "backend" and check.status != "skipped" for check in earlier.checks)
    return (
        record
        if computed and result.status == "unverified"
        else record.model_copy(update={"verification": result})
    )


def require_not_failed(verification: Verification, generation: Generation) -> None:
    if verification.status == "failed":
        failed = [check for check in verification.checks if check.status == "failed"]
        where = {None: ""} | {
            each.device: f" on device {each.device}" for each in failed if each.device is not None
        }
        raise Failure(
            f"{len(failed)} of {len(verification.checks)} checks failed",
            details=[f"- {check.name}{where[check.device]}: {check.detail}" for check in failed[:20]],
            hint=f"To look into it: {source_command(generation.path)}",
        )
