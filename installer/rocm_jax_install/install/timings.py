"""The times that installs at this site took. They are notes in the cache, and beat the estimates."""

import contextlib
import re
from collections.abc import Iterator, Mapping
from typing import TYPE_CHECKING

from rocm_jax_install.building.compile_clock import CompileClock
from rocm_jax_install.fetching.cache import Cache, Note
from rocm_jax_install.host import resources
from rocm_jax_install.manifests.stage_names import PACKAGES
from rocm_jax_install.state.store import Store

if TYPE_CHECKING:
    from rocm_jax_install.install.forecast import Forecast

_KIND = "time"


def _recorded(cache: Cache, key: object) -> dict[int, float]:
    """The latest seconds for each number of jobs."""
    note = cache.note(_KIND, key)
    return {
        int(jobs): float(seconds)
        for jobs, seconds in (note.facts if note else {}).items()
        if re.fullmatch(r"[1-9][0-9]{0,5} [0-9]{1,9}\.[0-9]", f"{jobs} {seconds}")
    }


def nearest(cache: Cache, key: object, jobs: int) -> tuple[int, float] | None:
    """The jobs and seconds of the recorded run that is most like one with these jobs."""
    return min(_recorded(cache, key).items(), key=lambda run: max(run[0] / jobs, jobs / run[0]), default=None)


def _record(cache: Cache, key: object, jobs: int, seconds: float) -> None:
    runs = _recorded(cache, key) | {jobs: seconds}
    # A time is not worth failing an install for.
    with contextlib.suppress(OSError):
        cache.write_note(_KIND, key, Note(facts={str(jobs): f"{each:.1f}" for jobs, each in runs.items()}))


@contextlib.contextmanager
def recording_compiles(expected: "Forecast") -> Iterator[None]:
    """Record each build that finishes, even if a later one fails."""
    store, jobs = Store(expected.plan.target.prefix.store), resources.busy_processors(expected.jobs)
    builds = [
        (row.stage.name, inputs, row.time_key, store.find(row.stage.name, inputs))
        for row in expected.rows
        if row.how == "compile" and row.stage and (inputs := row.stage.inputs()) is not None
    ]
    try:
        yield
    finally:
        for name, inputs, key, earlier in builds:
            # The clock stays at 0 if another install has made the build meanwhile.
            total = CompileClock(expected.scratch, name, inputs).read()
            if total and store.find(name, inputs) != earlier:
                _record(expected.cache, key, jobs, total / jobs)


def record_steps(expected: "Forecast", seconds: Mapping[str, float]) -> None:
    """Record the rest of a finished install, from the seconds of each stage's steps."""
    own = {row.name for row in expected.rows if row.time_key and row.name != PACKAGES}
    rest = sum(each for name, each in seconds.items() if name not in own)
    for row in expected.rows:
        if row.time_key and row.how != "compile" and row.name in seconds:
            took = rest if row.name == PACKAGES else seconds[row.name]
            _record(expected.cache, row.time_key, resources.busy_processors(expected.jobs), took)
