"""A result in words and console tables."""

import collections

from rocm_jax_install.base import console
from rocm_jax_install.base.text import format_duration, format_table
from rocm_jax_install.bench.metrics import format_number
from rocm_jax_install.bench.result import Check, Comparison, Result, Run


def quantity(check: Check) -> str:
    return "" if check.value is None else f"{format_number(check.value)} {check.unit}".strip()


def describe(check: Check) -> str:
    expected = f"expected {check.expected}" if check.expected not in ("", "info") else ""
    return ", ".join(filter(None, (quantity(check), expected, check.detail)))


def facts(run: Run) -> list[str]:
    def counted(count: int | None, noun: str) -> str | None:
        return f"{count:,} {noun}{'s' * (count != 1)}" if count else None

    known = (
        run.model,
        run.precision,
        counted(run.nodes, "node"),
        counted(run.devices, "device"),
        counted(run.steps, "step"),
        format_duration(run.seconds) if run.seconds else None,
    )
    return [fact for fact in known if fact]


def tally(result: Result) -> str:
    counts = collections.Counter[str](check.status for _, check in result.checks())
    words = {"FAIL": "failed", "PASS": "passed", "RECORD": "recorded", "N/A": "without a value"}
    text = ", ".join(f"{counts[status]} {word}" for status, word in words.items() if counts[status])
    skipped = sum(run.status == "SKIPPED" for run in result.sweeps)
    return (text or "no checks") + (
        f"; {skipped} of {len(result.sweeps)} sweeps did not run" if skipped else ""
    )


def render(result: Result) -> str:
    sections = [_run(run) for run in (*result.stages, *result.sweeps)]
    if result.comparison:
        sections.append(_comparison(result.comparison))
    failures = [f"  {run.name}: {check.name}: {describe(check)}" for run, check in result.failures()]
    sections.append("\n".join([f"{result.verdict}: {tally(result)}", *failures]))
    return console.plain("\n\n".join(sections))


def _table(rows: list[list[str]]) -> list[str]:
    return [f"  {line}" for line in format_table(rows).split("\n")]


def _run(run: Run) -> str:
    if run.skipped:
        return f"{run.name}: skipped, {run.skipped}"
    rows = [[check.status, check.name, quantity(check), check.expected, check.detail] for check in run.checks]
    heading = f"{run.name} ({', '.join(facts(run))})" if facts(run) else run.name
    remarks = [f"  warning: {warning}" for warning in run.warnings] + [f"  log: {run.log}"] * bool(run.log)
    return "\n".join([heading, *_table(rows), *remarks])


def _comparison(comparison: Comparison) -> str:
    lines = [f"Against {comparison.earlier}"]
    if comparison.changes:
        lines += _table(
            [
                [
                    change.verdict,
                    change.sweep,
                    change.metric,
                    f"{format_number(change.before)} -> {format_number(change.after)}",
                    f"{change.percent:+.1f}%",
                ]
                for change in comparison.changes
            ]
        )
    if comparison.versions:
        lines += _table(
            [
                ["changed", change.name, f"{change.before or 'absent'} -> {change.after or 'absent'}"]
                for change in comparison.versions
            ]
        )
    return "\n".join(lines + [f"  note: {note}" for note in comparison.notes])
