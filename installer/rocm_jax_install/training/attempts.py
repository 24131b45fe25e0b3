"""The records of a run's attempts, for `report`."""

from pathlib import Path

from rocm_jax_install.runs.folder import RunFolder
from rocm_jax_install.runs.records import Attempt as Attempt


def read(folder: Path) -> list[Attempt]:
    return RunFolder(folder).attempts()
