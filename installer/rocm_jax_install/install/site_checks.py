"""Points from a site stage's failed check to its table in the manifest, where the remedy lies."""

import contextlib
import re
from collections.abc import Iterator

from rocm_jax_install.base.errors import Failure
from rocm_jax_install.building.target import Target
from rocm_jax_install.manifests.record import Check
from rocm_jax_install.stages.builders.source import BuildSettings
from rocm_jax_install.state.prefix import Generation


def _owners(target: Target) -> dict[str, str]:
    """The stage behind each check that a [site] table asks for."""
    owners: dict[str, str] = {}
    for name, table in target.release.site.items():
        if name in target.stages:
            imports = table.check.imports if isinstance(table, BuildSettings) else []
            owners |= dict.fromkeys([f"check {name}", *(f"import {module}" for module in imports)], name)
    return owners


def _remedy(stage: str, check: Check, generation: Generation) -> str:
    if module := re.search(r"No module named '([\w.]+)'", check.detail):
        if f"{check.name}.".startswith(f"import {module[1]}."):
            return f"the build installs no module `{module[1]}`. Correct `check.imports`."
        return f"list the package that has `{module[1]}` under `packages`, or its stage under `needs`."
    if library := re.search(r"([\w+.-]+): cannot open shared object", check.detail):
        return (
            f"add the stage that has {library[1]} to `needs`. If it is the host's, install it, "
            "or put its folder on LD_LIBRARY_PATH under [environment.paths]."
        )
    if "undefined symbol" in check.detail:
        return "it was linked against another library than it loads. Check `needs` and `arguments`."
    if check.name.startswith("import "):
        return "correct its source, or give it the `packages` and `variables` that it needs."
    if check.detail.startswith("FileNotFoundError"):
        programs = sorted(path.name for path in (generation.path / stage).glob("bin/*"))
        has = f" The stage's bin/ has: {', '.join(programs[:10])}." if programs else ""
        return f"`check.command` names no program on env.sh's PATH.{has}"
    return (
        "correct its source, `variables` or `check.command`. The command gets none of your shell's "
        "variables; if it needs a GPU, set `check.needs_gpu = true`."
    )


@contextlib.contextmanager
def explained(target: Target, generation: Generation) -> Iterator[None]:
    """Around a new generation's verification."""
    try:
        yield
    except Failure as failure:
        checks = generation.record().verification.checks if generation.complete else []
        failed, owners = [check for check in checks if check.status == "failed"], _owners(target)
        own = [(owners[check.name], check) for check in failed if check.name in owners]
        # Where one of ours fails too, that is the likelier cause.
        if own and len(own) == len(failed):
            # The usual causes are those of a job that ran outside the environment.
            failure.details = [line for line in failure.details if not line.startswith(("likely cause", " "))]
            remedies = dict.fromkeys(
                f"{target.manifest.where(f'site.{stage}')}: {_remedy(stage, check, generation)}"
                for stage, check in own
            )
            failure.hint = "\n      ".join([*remedies, *filter(None, [failure.hint])])
        raise
