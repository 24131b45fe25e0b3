"""A result in words and console tables."""

import collections
import datetime

from rocm_jax_install.base import console
from rocm_jax_install.base.text import format_duration, format_table
from rocm_jax_install.report.metrics import format_number
from rocm_jax_install.report.result import AttemptSummary, Check, Comparison, Result, RunResult, TimeSpent


def quantity(check: Check) -> str:
    return "" if check.value is None else f"{format_number(check.value)} {check.unit}".strip()


def describe(check: Check) -> str:
    expected = f"expected {check.expected}" if check.expected not in ("", "info") else ""
    return ", ".join(filter(None, (quantity(check), expected, check.detail)))


def facts(run: RunResult) -> list[str]:
    def counted(count: int | None, noun: str) -> str | None:
        if not count:
            return None
        return f"1 {noun}" if count == 1 else f"{count:,} {noun}s"

    known = (
        run.model,
        run.precision,
        counted(run.nodes, "node"),
        counted(run.devices, "device"),
        counted(run.steps, "step"),
        counted(len(run.attempts), "attempt") if len(run.attempts) > 1 else None,
        format_duration(run.seconds) if run.seconds else None,
    )
    return [fact for fact in known if fact]


ATTEMPT_HEADINGS = ["Attempt", "Started", "Lasted", "First step after", "Steps", "Lost", "Ending"]


def attempt_row(attempt: AttemptSummary) -> list[str]:
    started, ended, ending = attempt.started, attempt.ended, attempt.reason or attempt.ending
    if not ending.lower().startswith(attempt.ending):
        ending = f"{attempt.ending}: {ending}"
    trained = attempt.first_step is not None and attempt.last_step is not None
    return [
        str(attempt.number),
        f"{datetime.datetime.fromtimestamp(started):%b %d %H:%M:%S}" if started else "-",
        format_duration(ended - started) if started and ended else "-",
        "-" if attempt.startup_seconds is None else format_duration(attempt.startup_seconds),
        f"{attempt.first_step:,} to {attempt.last_step:,}" if trained else "none",
        f"{attempt.steps_lost:,}",
        ending,
    ]


def time_parts(time: TimeSpent) -> list[tuple[str, str, float]]:
    """The key, the words and the percentage of each use of the time."""
    parts = [
        ("training", "training", time.training_seconds),
        ("lost", "lost steps", time.lost_seconds),
        ("overhead", "starting, compiling, saving and stalls", time.overhead_seconds),
        ("waiting", "between attempts", time.waiting_seconds),
    ]
    shares = (
        (key, words, 100 * seconds / time.total_seconds) for key, words, seconds in parts if seconds > 0
    )
    return [(key, f"{share:.{int(share < 10)}f}% {words}", share) for key, words, share in shares]


def _account(run: RunResult) -> list[str]:
    lines = _table([ATTEMPT_HEADINGS, *map(attempt_row, run.attempts)]) if len(run.attempts) > 1 else []
    if run.time:
        parts = "; ".join(words for _, words, _ in time_parts(run.time))
        lines.append(f"  time: {format_duration(run.time.total_seconds)}, of which {parts}")
    return lines


def tally(result: Result) -> str:
    counts = collections.Counter[str](check.status for _, check in result.checks())
    words = {
        "FAIL": "failed",
        "INCOMPLETE": "not finished",
        "PASS": "passed",
        "RECORD": "recorded",
        "N/A": "without a value",
    }
    text = ", ".join(f"{counts[status]} {word}" for status, word in words.items() if counts[status])
    text = text or "no checks"
    if skipped := sum(run.status == "SKIPPED" for run in result.sweeps):
        text += f"; {skipped} of {len(result.sweeps)} sweeps did not run"
    return text


def render(result: Result) -> str:
    sections = [_run(run) for run in result.runs]
    if result.comparison:
        sections.append(_comparison(result.comparison))
    failures = [f"  {run.name}: {check.name}: {describe(check)}" for run, check in result.problems()]
    sections.append("\n".join([f"{result.verdict}: {tally(result)}", *failures]))
    return console.plain("\n\n".join(sections))


def _table(rows: list[list[str]]) -> list[str]:
    return [f"  {line}" for line in format_table(rows).split("\n")]


def _run(run: RunResult) -> str:
    if run.skipped:
        return f"{run.name}: skipped, {run.skipped}"
    rows = [[check.status, check.name, quantity(check), check.expected, check.detail] for check in run.checks]
    heading = f"{run.name} ({', '.join(facts(run))})" if facts(run) else run.name
    remarks = [f"  warning: {warning}" for warning in run.warnings]
    if run.log:
        remarks.append(f"  log: {run.log}")
    causes = [f"  {line}" for cause in run.causes for line in f"cause: {cause}".split("\n")]
    return "\n".join([heading, *_table(rows), *_account(run), *causes, *remarks])


def _comparison(comparison: Comparison) -> str:
    lines = [f"Against {comparison.earlier}"]
    speeds = [
        [
            change.verdict,
            change.sweep,
            change.metric,
            f"{format_number(change.before)} -> {format_number(change.after)}",
            f"{change.percent:+.1f}%",
        ]
        for change in comparison.changes
    ]
    versions = [
        ["changed", change.name, f"{change.before or 'absent'} -> {change.after or 'absent'}"]
        for change in comparison.versions
    ]
    for rows in filter(None, (speeds, versions)):
        lines += _table(rows)
    return "\n".join(lines + [f"  note: {note}" for note in comparison.notes])
