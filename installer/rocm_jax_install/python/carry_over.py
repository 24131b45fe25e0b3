"""Brings the packages that the user added to one generation into the next."""

from pathlib import Path

from rocm_jax_install.base import process
from rocm_jax_install.base.console import Step
from rocm_jax_install.base.errors import Failure
from rocm_jax_install.base.redact import public_url
from rocm_jax_install.fetching.network import local_path
from rocm_jax_install.manifests.record import Installed
from rocm_jax_install.python import site
from rocm_jax_install.python.uv import Uv
from rocm_jax_install.state.prefix import Generation


def _editable_source(distribution: site.Distribution) -> Path | None:
    origin = distribution.direct_url or {}
    folder = local_path(origin["url"]) if origin.get("dir_info", {}).get("editable") else None
    return folder if folder and folder.is_dir() else None


def carry_over(
    old: Generation, record: Installed, new: Generation, excluded: list[str], uv: Uv, step: Step
) -> None:
    """A second pass, held to our versions: a conflict stops the run before the switch."""
    provided = {each.name for each in site.distributions(new.site_packages)}
    arguments, names = [], []
    for each in site.added_by_user(old.site_packages, record):
        label = f"{each.name} {each.version}"
        if each.name in {*excluded, *record.excluded}:
            step.note(f"your {label} is not carried over: it would overwrite the release's own files")
        elif each.name in provided:
            step.note(f"your {label} makes way for the release's own")
        elif each.direct_url is None:
            arguments.append(f"{each.name}=={each.version}")
            names.append(label)
        elif folder := _editable_source(each):
            arguments += ["--editable", folder.as_uri()]
            names.append(f"{label} (editable)")
        else:
            step.note(f"your {label}, from {public_url(each.direct_url['url'])}, is not carried over")
    if not arguments:
        return
    (uv.folder / "ours.txt").write_text(new.constraints_path.read_text())
    (uv.folder / "unwanted.txt").write_text("\n".join(excluded))
    try:
        limits = ("--constraints=ours.txt", "--excludes=unwanted.txt")
        uv.run("pip", "install", "--python", new.venv, *limits, *arguments, step=step)
    except process.CommandFailed as failure:
        raise Failure(
            f"The packages that you added cannot join the new environment: {', '.join(names)}",
            details=failure.details,
            hint="Change them with pip in the active environment, or leave them behind with --no-carry-over.",
        ) from None
    step.note(f"carried over your {', '.join(names)}")
