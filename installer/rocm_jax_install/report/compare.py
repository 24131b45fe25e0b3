"""What got slower since an earlier result, next to what changed in the installation."""

from pathlib import Path
from typing import Literal

from rocm_jax_install.report import metrics
from rocm_jax_install.report.result import Change, Comparison, Result, RunResult, VersionChange
from rocm_jax_install.report.sweeps import canonical

# +1 where more is faster.
_DIRECTIONS = {metrics.TOKENS: 1, metrics.TFLOPS: 1, metrics.STEADY_TOKENS: 1, metrics.STEADY_SECONDS: -1}
NOISE_PERCENT = 2.0


def compare(result: Result, earlier: Result, source: Path) -> Comparison:
    changes, notes = [], []
    before_by_name = {canonical(run.name): run for run in earlier.sweeps}
    for run in result.sweeps:
        before = before_by_name.get(canonical(run.name))
        if before is None and len(result.sweeps) == len(earlier.sweeps) == 1:
            before = earlier.sweeps[0]
            notes.append(f"{run.name} is compared with {before.name}, the only earlier sweep")
        found = _changes(run, before) if before else []
        if not found:
            notes.append(f"{run.name} has no figures on both sides to compare")
        changes += found
        for fact in ("model", "devices"):
            old, new = getattr(before, fact, None), getattr(run, fact)
            if old and new and old != new:
                notes.append(f"{run.name} differs in its {fact}: {old} then, {new} now")
    if earlier.gpu and result.gpu and earlier.gpu != result.gpu:
        notes.append(f"the GPU differs: {earlier.gpu} then, {result.gpu} now")

    old_versions, new_versions = earlier.versions, result.versions
    # A log names only jax and jaxlib; what it leaves out was not removed.
    whole = "release" in old_versions and "release" in new_versions
    names = old_versions.keys() | new_versions.keys() if whole else old_versions.keys() & new_versions.keys()
    versions = [
        VersionChange(name=name, before=old_versions.get(name), after=new_versions.get(name))
        for name in sorted(names)
        if old_versions.get(name) != new_versions.get(name)
    ]
    if not versions:
        notes.append("no recorded version changed" if names else "versions are not known on both sides")
    changes.sort(key=lambda change: change.verdict != "slower")
    return Comparison(earlier=str(source), changes=changes, versions=versions, notes=notes)


def _changes(run: RunResult, before: RunResult) -> list[Change]:
    changes = []
    for name, direction in _DIRECTIONS.items():
        old, new = before.metrics.get(name), run.metrics.get(name)
        if not old or new is None:
            continue
        percent = (new / old - 1) * 100
        verdict: Literal["slower", "faster", "same"] = "faster" if percent * direction > 0 else "slower"
        if abs(percent) <= NOISE_PERCENT:
            verdict = "same"
        changes.append(
            Change(sweep=run.name, metric=name, before=old, after=new, percent=percent, verdict=verdict)
        )
    return changes
