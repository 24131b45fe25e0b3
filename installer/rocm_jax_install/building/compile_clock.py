"""Adds up the time that a build compiles for, over all the runs that it takes to finish."""

import contextlib
import math
import time
from collections.abc import Iterator
from pathlib import Path

from rocm_jax_install.base import files
from rocm_jax_install.host import resources
from rocm_jax_install.state.store import Inputs


class CompileClock:
    """Counts seconds times processors, as a build may resume with other --jobs. It lies in scratch."""

    def __init__(self, scratch: Path, stage: str, inputs: Inputs | None) -> None:
        self._path = scratch / f"clock-{stage}-{files.key_of(inputs)}"

    def reset(self) -> None:
        self._write("0")

    def read(self) -> float | None:
        """None if a part of the build was not counted."""
        try:
            total = float(self._path.read_text())
        except (OSError, ValueError):
            return None
        return total if math.isfinite(total) else None

    def _write(self, text: str) -> None:
        with contextlib.suppress(OSError):
            self._path.write_text(text)

    @contextlib.contextmanager
    def running(self, jobs: int) -> Iterator[None]:
        before, started = self.read(), time.monotonic()
        # What `kill -9` leaves, so that the rest of the build is not taken for the whole.
        self._write("")
        try:
            yield
        finally:
            if before is not None:
                self._write(str(before + (time.monotonic() - started) * resources.busy_processors(jobs)))
