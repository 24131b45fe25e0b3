"""A bench's folder: where it goes, and whether it is ours to write to."""

from pathlib import Path

from rocm_jax_install.base import files
from rocm_jax_install.base.errors import BadInput
from rocm_jax_install.report import outputs, sweeps

RUNS = "runs"
# In the folder of each run that went through.
FINISHED = "finished.json"


def holds_bench(folder: Path) -> bool:
    """Refuses a folder in which a result would replace someone else's file."""
    earlier = outputs.earlier_result(folder)
    if earlier and earlier.command is None:
        return any((run.log or "").startswith(f"{RUNS}/") for run in earlier.runs)
    return bool(earlier and earlier.command == "bench")


def name_for(model: str) -> str:
    """How the name of a folder starts, if the user gives none."""
    return f"bench-{sweeps.slug(model)}"


def to_resume(out: Path | None, parent: Path, model: str) -> Path:
    candidates = [out] if out else sorted(parent.glob(f"{name_for(model)}-{'[0-9]' * 8}-*"), reverse=True)
    if found := next(filter(holds_bench, candidates), None):
        return found.absolute()
    raise BadInput(
        f"There is no bench to resume {f'in {out}' if out else f'under {parent}'}",
        hint="Name its folder with --out, or leave out --resume.",
    )


def create(out: Path | None, parent: Path, model: str) -> Path:
    if out and outputs.earlier_result(out):
        raise BadInput(
            f"{out} holds earlier results", hint="--resume goes on with a bench there. Or name another --out."
        )
    if out and (out / RUNS).exists():
        raise BadInput(f"{out / RUNS} exists, and a bench needs that name", hint="Name another --out.")
    try:
        folder = out or files.new_folder(parent, name_for(model))
        folder.mkdir(parents=True, exist_ok=True)
    except OSError as error:
        raise BadInput(
            f"Cannot make {error.filename}: {error.strerror}", hint="Name a folder with --out."
        ) from None
    return folder.absolute()
