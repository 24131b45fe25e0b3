"""Describes the model of --from, and puts it into a run's folder as files that transformers would load."""

import contextlib
import functools
import json
import os
import shutil
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

from rocm_jax_install.base import files

from . import exporting, weights
from .model_config import Table

_FILES_AT_ONCE = 8


@functools.cache
def _open(source: str) -> weights.Published | weights.Trained:
    """Once, so that the copy is of the commit that was described."""
    return weights.open_model(json.loads(source))


def _copy(model: weights.Published, name: str, folder: Path) -> None:
    """The Hub's cache never changes a file. A user may, so theirs are copied."""
    source = (model.folder / name).resolve()
    if model.commit:
        with contextlib.suppress(OSError):
            return os.link(source, folder / name)
    shutil.copyfile(source, folder / name)
    return None


def answer(request: Table) -> Table:
    model = _open(json.dumps(request["model"]))
    if "folder" not in request:
        if isinstance(model, weights.Published) and not model.commit:
            model.open()
        return {"model": weights.describe(model), "tokenizer": model.tokenizer, "warnings": model.warnings}
    folder = Path(request["folder"])
    with ThreadPoolExecutor(_FILES_AT_ONCE) as pool:
        if isinstance(model, weights.Trained):
            exporting.write_model(model, folder, request["model"]["dtype"])
        else:
            model.open()
            list(pool.map(lambda name: _copy(model, name, folder), model.files))
        return {"digest": files.key_of(list(pool.map(files.sha256_of, sorted(folder.glob("*.safetensors")))))}
