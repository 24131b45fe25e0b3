"""One account of a `train` run over all its attempts: one series, why each ended, and where the time went."""

import contextlib
import datetime
import itertools
import math
import os
import re
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, replace
from pathlib import Path

from rocm_jax_install.base import console
from rocm_jax_install.bench.result import AttemptSummary, TimeSpent
from rocm_jax_install.bench.rules import Rules
from rocm_jax_install.bench.run_log import RunLog, figures_in
from rocm_jax_install.bench.series import Curve, Series
from rocm_jax_install.logs.reading import read_lines
from rocm_jax_install.logs.steps import Step
from rocm_jax_install.logs.verdict import Verdict
from rocm_jax_install.training import attempts as stored

_RANK_LOG = re.compile(r"rank-(\d+)\.log(?:\.(\d+))?(?:\.gz)?")
# The time on a line from absl, which has no year, or from Primus.
_STAMP = re.compile(r"(?:\b[IWEF]|\[(?P<year>\d{4}))(?P<rest>\d{4} \d\d:\d\d:\d\d(?:\.\d{1,6})?)")
_BROKEN = ("failed", "hang", "node-lost")
_ENDINGS = {"passed": "finished", "failed": "failed", "unfinished": "unfinished"}


@dataclass(frozen=True)
class AttemptLogs:
    """By rank. `record` is None in the folders of releases that kept no attempts.json."""

    logs: list[Path]
    record: stored.Attempt | None = None


@dataclass(frozen=True)
class History:
    # The latest attempt's log, with the series, the settings and the verdict of the whole run.
    log: RunLog
    attempts: list[AttemptSummary]
    time: TimeSpent | None
    curve: Curve


def find_attempts(folder: Path) -> list[AttemptLogs]:
    """Oldest first. Empty if this is not the folder of a `train` run."""
    by_suffix: dict[float, dict[int, Path]] = {}
    for path in folder.glob("rank-*.log*"):
        if name := _RANK_LOG.fullmatch(path.name):
            by_suffix.setdefault(int(name[2]) if name[2] else math.inf, {})[int(name[1])] = path
    found = [[ranks[rank] for rank in sorted(ranks)] for _, ranks in sorted(by_suffix.items())]
    present = {path.name.removesuffix(".gz"): path for logs in found for path in logs}
    recorded = [
        AttemptLogs([present[name] for name in record.logs if name in present], record)
        for record in stored.read(folder)
    ]
    # A run of an earlier release may have been resumed by this one.
    named = {path for attempt in recorded for path in attempt.logs}
    unrecorded = [
        AttemptLogs([path for path in logs if path not in named])
        for logs in found
        if logs[0] not in named and (not recorded or logs[0].name.startswith("rank-0."))
    ]
    return [attempt for attempt in unrecorded + recorded if attempt.logs or attempt.record]


def other_ranks(first: Path, nodes: int | None) -> list[Path]:
    """The logs that `train` wrote beside rank-0.log."""
    beside = (first.with_name(f"rank-{rank}.log") for rank in range(1, nodes or 1))
    return [path for path in beside if first.name == "rank-0.log" and path.exists()]


def read(attempts: Sequence[AttemptLogs], rules: Rules) -> History:
    firsts = [_first_step(attempt) for attempt in attempts]
    series, not_finite = Series(rules), None
    settings: dict[str, str] = {}
    summaries, lost = [], []
    for index, attempt in enumerate(attempts):
        until = min((step for step in firsts[index + 1 :] if step is not None), default=math.inf)
        first_log, *others = attempt.logs or [Path(os.devnull)]
        log = RunLog(first_log, rules, others, earlier=series, until=until)
        kept, series = log.series.count - series.count, log.series
        settings, not_finite = settings | log.settings, not_finite or log.not_finite
        is_latest = index == len(attempts) - 1
        summaries.append(_summary(index + 1, attempt, log, firsts[index], kept, is_latest=is_latest))
        lost.append(list(log.lost))
    series.finish()
    _note_unlogged_steps(summaries)
    log.settings, log.not_finite = settings, not_finite
    log.verdict = _verdict_of_run(log, summaries)
    restarts = [(each.number, each.first_step) for each in summaries[1:] if each.first_step is not None]
    curve = replace(series.curve(), restarts=restarts, lost=[steps for steps in lost if steps])
    return History(log, summaries, _time_spent(summaries, series), curve)


def _note_unlogged_steps(attempts: Sequence[AttemptSummary]) -> None:
    """MaxText logs a step during the next, so an attempt that saves and stops never logs its last."""
    trained = [each for each in attempts if each.last_step is not None]
    for attempt, following in itertools.pairwise(trained):
        first, last = (attempt.last_step or 0) + 1, (following.first_step or 0) - 1
        if first <= last:
            which = f"step {first:,} is" if first == last else f"steps {first:,} to {last:,} are"
            attempt.reason = "; ".join(
                filter(None, [attempt.reason, f"{which} in the checkpoint, but in no log"])
            )


def _first_step(attempt: AttemptLogs) -> int | None:
    """Where the attempt took up the run, or is about to."""
    record = attempt.record
    if record and record.first_step is not None:
        return record.first_step
    for line in read_lines(attempt.logs[0]) if attempt.logs else ():
        if isinstance(step := figures_in(line), Step):
            return step.step
    if record and record.resumed_from is not None and not record.ending:
        return record.resumed_from + 1
    return None


def _summary(
    number: int, attempt: AttemptLogs, log: RunLog, first_step: int | None, kept: int, *, is_latest: bool
) -> AttemptSummary:
    record = attempt.record
    if record and record.ending:
        ending, reason = str(record.ending), record.reason
    elif record and is_latest and log.verdict.status != "failed":
        ending, reason = "running", "running, or its launcher was killed"
    else:
        ending, reason = _ENDINGS[log.verdict.status], log.verdict.reason
    started = ended = first_step_at = None
    if attempt.logs:
        written = max(path.stat().st_mtime for path in attempt.logs)
        stamps = [*_times(log.ends.head, written), *_times(log.ends.tail, written)]
        started, ended = min(stamps, default=None), written if record else max(stamps, default=None)
    if record:
        started, first_step_at = record.started, record.first_step_at
        ended = record.ended or max(ended or 0.0, record.started)
    return AttemptSummary(
        number=number,
        ending=ending,
        reason=reason and console.plain(reason),
        started=started,
        ended=ended,
        startup_seconds=first_step_at - started if first_step_at and started else None,
        nodes=record.nodes if record else [],
        first_step=first_step,
        last_step=log.last_step,
        steps_kept=kept,
        steps_lost=log.lost.count,
        log=str(attempt.logs[0].absolute()) if attempt.logs else None,
    )


def _times(lines: Iterable[str], written: float) -> Iterable[float]:
    """The times on the lines of a log that was last `written` then."""
    limit = datetime.datetime.fromtimestamp(written) + datetime.timedelta(days=2)
    for stamp in filter(None, (_STAMP.search(console.plain(line[:100])) for line in lines)):
        rest = stamp["rest"] + ".0" * ("." not in stamp["rest"])
        for year in [stamp["year"]] if stamp["year"] else [limit.year, limit.year - 1]:
            with contextlib.suppress(ValueError):
                time = datetime.datetime.strptime(f"{year}{rest}", "%Y%m%d %H:%M:%S.%f")
                if time <= limit:
                    yield time.timestamp()
                    break


def _verdict_of_run(log: RunLog, attempts: list[AttemptSummary]) -> Verdict:
    """The latest attempt's, with what only the launcher or an earlier attempt knows."""
    verdict, latest = log.verdict, attempts[-1]
    planned = verdict.planned_steps or log.whole_setting("steps")
    last = log.series.steps.last
    reached = f"at step {last.step:,}" if last else "before its first step"
    reached += f" of {planned:,}" if last and planned else ""
    if verdict.status == "failed":
        return verdict
    if latest.ending in _BROKEN:
        return replace(verdict, status="failed", reason=latest.reason or f"{latest.ending}, {reached}")
    if latest.ending == "running":
        reason = f"The run is {reached}: it is still going, or its launcher was killed"
        return replace(verdict, status="unfinished", reason=reason, findings=[])
    if latest.last_step is None and last and planned and last.step >= planned - 1:
        # Started again after its end, it had nothing left to do.
        return replace(verdict, status="passed", reason=None, findings=[])
    if latest.ending not in _ENDINGS.values() and not (last and planned and last.step >= planned - 1):
        return replace(verdict, status="unfinished", reason=f"The run ended {reached}: {latest.ending}")
    return verdict


def _time_spent(attempts: list[AttemptSummary], series: Series) -> TimeSpent | None:
    """A step counts at the steady median, so that compiling, saving and stalls are not called training."""
    step_seconds = series.steady.seconds.percentile(50)
    spans = [(each.started, each.ended) for each in attempts if each.started and each.ended]
    if step_seconds is None or not spans or len(spans) < sum(each.last_step is not None for each in attempts):
        return None
    total = max(end for _, end in spans) - min(start for start, _ in spans)
    if total <= 0:
        return None
    running = min(sum(end - start for start, end in spans), total)
    training = min(step_seconds * series.count, running)
    lost = min(step_seconds * sum(each.steps_lost for each in attempts), running - training)
    return TimeSpent(
        total_seconds=total,
        training_seconds=training,
        lost_seconds=lost,
        overhead_seconds=running - training - lost,
        waiting_seconds=total - running,
    )
