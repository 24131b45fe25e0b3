"""Writes a run's model into a folder of the user's, whole or not at all."""

import contextlib
from collections.abc import Iterator, Mapping
from pathlib import Path

from rocm_jax_install.base import console, files
from rocm_jax_install.base.errors import BadInput
from rocm_jax_install.runs.folder import remove_if_empty
from rocm_jax_install.state.prefix import Generation
from rocm_jax_install.training import base_model
from rocm_jax_install.training.configs import Table
from rocm_jax_install.training.helper import Helper


@contextlib.contextmanager
def _filled(folder: Path) -> Iterator[Path]:
    """The files are made inside it, as it may be a mount point. Those that make it a model arrive last."""
    unfinished = list(folder.glob(files.TEMPORARY + 12 * "[0-9a-f]"))
    if folder.exists() and (not folder.is_dir() or set(folder.iterdir()) - set(unfinished)):
        raise BadInput(f"{folder} is not an empty folder", hint="Name a new one: nothing is written over.")
    if not files.can_write(folder):
        raise BadInput(f"Cannot write to {folder}")
    new = [path for path in (folder, *folder.parents) if not path.exists()]
    for path in unfinished:
        files.remove(path)
    made = files.temporary_name(folder / "model")
    made.mkdir(parents=True)
    try:
        yield made
        for path in sorted(
            made.iterdir(), key=lambda path: path.name in ("config.json", "adapter_config.json")
        ):
            path.rename(folder / path.name)
    finally:
        files.remove(made)
        remove_if_empty(*new)


def write(
    generation: Generation, environ: Mapping[str, str], source: Table, folder: Path, dtype: str, adapter: bool
) -> None:
    request = {"source": source, "dtype": dtype, "adapter": adapter}
    with (
        _filled(folder) as made,
        contextlib.closing(Helper(generation, "exporting", environ)) as helper,
        base_model.prover(generation, environ) as prover,
    ):
        # A model that came by --from was proved then, with the same table and the same config.
        if needs_proof := not source["base"]:
            prover.start()
        with console.step("export", f"writing the checkpoint of step {source['step']}") as step:
            options = helper.ask({**request, "folder": made}, step)["options"]
        options["model_name"] = source["options"]["model_name"]
        if needs_proof and (error := base_model.prove(prover, made, options, None)) is not None:
            console.say(base_model.proof_line(error))
