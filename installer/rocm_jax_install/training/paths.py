"""The paths that users give, made to mean the same from any directory."""

import os
import re
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

from rocm_jax_install.base import files
from rocm_jax_install.runs.folder import exists
from rocm_jax_install.training.data_files import kind_of
from rocm_jax_install.training.layers import USERS, Options

_HUB_NAME = re.compile(r"\w[\w.-]*/[\w.-]+(@[\w./-]+)?")
STARTING_WEIGHTS = ("load_parameters_path", "load_full_state_path")
_OUTPUTS = ("base_output_directory", "metrics_file")
_DATA_FILES = {
    "grain": ("grain_train_files", "grain_eval_files", "grain_train_mixture_config_path"),
    "hf": ("hf_train_files", "hf_eval_files"),
    "tfds": ("dataset_path",),
}
_HF_FILE_READERS = ("json", "parquet", "text", "csv", "arrow")


def is_on_the_hub(text: str) -> bool:
    is_path = kind_of(text) or os.path.exists(text.partition("/")[0])
    return bool(_HUB_NAME.fullmatch(text)) and not is_path


def absolute(text: str) -> str:
    """The same for every spelling of a path."""
    return text if is_on_the_hub(text) else os.path.abspath(os.path.expanduser(text))


def find(text: str, earlier: str | None = None) -> str | None:
    """The absolute path, if there is such a file here, or in the directory of an `earlier` command."""
    places = (os.path.join(folder, os.path.expanduser(text)) for folder in (os.getcwd(), earlier) if folder)
    return next((os.path.abspath(place) for place in places if text and exists(place)), None)


def safe_name(name: str) -> str:
    return re.sub(r"[^\w.-]+", "-", name)


def stamp(names: Sequence[str]) -> str:
    """A key that changes when these files do."""
    found = ((name, os.stat(name)) for name in names if os.path.exists(name))
    return files.key_of([(name, status.st_size, status.st_mtime_ns) for name, status in found])


def data_options(values: Mapping[str, Any]) -> tuple[str, ...]:
    """The options that name files which this run reads. Under another `hf_path`, they are on the Hub."""
    if values["dataset_type"] == "hf" and values.get("hf_path") not in _HF_FILE_READERS:
        return ()
    return _DATA_FILES.get(values["dataset_type"], ())


def make_absolute(options: Options, earlier: str | None) -> None:
    """Orbax needs that, Primus runs in another folder, and so may the command that resumes."""
    for key in (*_OUTPUTS, *STARTING_WEIGHTS, *data_options(options), "tokenizer_path"):
        text = options.get(key)
        if not options.is_from(key, *USERS) or not text or not isinstance(text, str) or "://" in text:
            continue
        path = find(text, earlier)
        if key in _OUTPUTS:
            path = path or os.path.abspath(os.path.expanduser(text))
        # MaxText refuses an option that is both in a variable and on its command line.
        if path and not options.choices[key].source.startswith("M_"):
            options.restate(key, Path(path))
