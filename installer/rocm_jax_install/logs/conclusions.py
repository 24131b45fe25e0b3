"""Reasons from the course of a run's logs: which of the lines that a scan kept explain how it ended."""

import math
from collections.abc import Iterator, Sequence
from dataclasses import replace

from rocm_jax_install.logs import unknown
from rocm_jax_install.logs.findings import LogFinding, merged, new_finding, quote
from rocm_jax_install.logs.log import Log
from rocm_jax_install.logs.refinements import refined
from rocm_jax_install.logs.scan import LAST_LINES, Scan, Sighting
from rocm_jax_install.logs.signatures import catalogue
from rocm_jax_install.logs.steps import Moment

_DIVERGED_BY = 5.0


def conclude(logs: Sequence[Log], planned_steps: int | None) -> list[LogFinding]:
    """What the logs of one run add up to, the likeliest root first."""
    facts = {id for log in logs for id, _ in log.scan.sightings}
    trained = any(log.scan.last_step for log in logs)
    findings: list[LogFinding] = []
    for log in logs:
        # Some launchers print steps on one rank only. Another rank's steps then prove that this one started.
        started = trained and not log.scan.last_step
        findings += _in_one_log(log, facts, started)
        findings += _divergence(log)
    # When one rank names the cause, the others' unknown errors are its echo.
    explained = {each.file for each in findings if each.role == "cause" and not each.survived}
    findings = [each for each in findings if each.id != "unknown" or not explained - {each.file}]
    if any(each.role in ("cause", "unknown") and not each.survived for each in findings):
        findings = [each for each in findings if not each.signature.vague]
    signatures = [each.signature for each in findings if not each.is_warning]
    if all(each.lasting for each in signatures) and not (trained and signatures):
        findings += _missing_end(logs, facts, planned_steps)
    findings += _silent_ranks(logs, findings)
    by_name = {log.name: log for log in logs}
    return merged(_located(refined(each, logs), by_name[each.file]) for each in findings)


def _located(finding: LogFinding, log: Log) -> LogFinding:
    file, line = log.locate(finding.line)
    return replace(finding, file=file, line=line)


def _in_one_log(log: Log, facts: set[str], started: bool) -> list[LogFinding]:
    sighted = list(_sighted(log, facts, started))
    live = [(seen, finding) for seen, finding in sighted if not finding.is_warning]
    causes = [seen for seen, finding in live if finding.role == "cause"]
    faults = [seen for seen, finding in live if finding.known]
    failure = unknown.in_traceback(log, faults, [seen for seen, finding in live if not finding.known])
    if not failure and all(not finding.known or seen.signature.lasting for seen, finding in live):
        failure = unknown.in_last_lines(log, [seen for seen, _ in live], started)
    # A cause that was only a warning yields to an error, unless it is that ROCm did not load.
    has_error = failure or any(not seen.only_warned for seen in causes)
    doubtful = [
        seen for seen in causes if has_error and seen.only_warned and seen.signature.library != "rocm"
    ]
    findings = [replace(each, role="effect") if seen in doubtful else each for seen, each in sighted]
    return [*findings, failure] if failure else findings


def _sighted(log: Log, facts: set[str], started: bool) -> Iterator[tuple[Sighting, LogFinding]]:
    for seen in log.scan.sightings.values():
        signature = seen.signature
        if signature.role == "context" or not facts >= {*signature.needs} or facts & {*signature.unless}:
            continue
        if signature.until and log.scan.last_line_of(signature.until) > seen.last_line:
            continue
        if any(0 < log.scan.last_line_of(id) < seen.line for id in signature.after):
            continue
        if signature.final and log.scan.last_message_line - seen.last_line >= LAST_LINES:
            continue
        survived = _survived(seen, log.scan, started)
        if signature.fatal and survived:
            continue
        if seen.moment.phase and seen.moment.phase in signature.during:
            signature = catalogue()[signature.during[seen.moment.phase]]
        finding = new_finding(signature, log, seen.moment, seen.values, seen.rank, seen.ranks)
        evidence = quote(seen.message.strip(), seen.signature.text)
        finding = replace(finding, line=seen.line, evidence=evidence, count=seen.count, survived=survived)
        # The moment is that of the last repeat, which says little about a line that training outlived.
        outlived = finding.is_warning or signature.lasting
        yield seen, replace(finding, phase=None, step=None) if outlived else finding


def _survived(seen: Sighting, scan: Scan, started: bool) -> bool:
    if seen.signature.lasting or seen.signature.role == "warning":
        return False
    last, planned = scan.last_step, scan.planned_steps
    finished = bool(last and planned and last.step >= planned - 1) and not scan.last_line_of("save-failed")
    if seen.signature.lead or seen.only_warned:
        return started or finished or scan.ends_in_progress or scan.trained_after(seen.moment, seen.ranks)
    # MaxText logs each step one step late, so one more line can follow what ended the run.
    stopped, before = "Training stopped" in seen.message, seen.moment.step
    if last and before and last.step == before.step + 1 and not finished and (planned or stopped):
        return False
    if stopped and last == scan.first_step:
        return False
    return scan.trained_after(seen.moment, seen.ranks)


def _divergence(log: Log) -> list[LogFinding]:
    """A loss that ends far above where it began. One that is not finite has a signature."""
    first, last = (step.loss if step else None for step in (log.scan.first_step, log.scan.last_step))
    if first is None or last is None or not max(2 * first, first + _DIVERGED_BY) < last < math.inf:
        return []
    values = {"first": f"{first:g}", "last": f"{last:g}"}
    return [new_finding(catalogue()["diverged"], log, Moment(log.scan.last_step_line), values)]


def _silent_ranks(logs: Sequence[Log], findings: Sequence[LogFinding]) -> list[LogFinding]:
    """When most ranks only say that they miss another, the one that says nothing is the one to look at."""
    live = [each for each in findings if not each.is_warning]
    if any(each.role != "symptom" for each in live) or all(each.id != "peer-lost" for each in live):
        return []
    speaking = {rank for each in live for rank in each.ranks}
    silent = {log.rank: log for log in logs if log.rank is not None and log.rank not in speaking}
    return [_at_the_end("silent-rank", log, {}) for log in silent.values() if len(silent) <= len(speaking)]


def _missing_end(logs: Sequence[Log], facts: set[str], planned_steps: int | None) -> list[LogFinding]:
    """A finding for logs that show no error, but stop before they should."""
    last_steps = {log: log.scan.last_step.step for log in logs if log.scan.last_step}
    values: dict[str, str] = {}
    if not any(log.scan.lines for log in logs):
        id, ended = "empty-log", list(logs[:1])
    elif not last_steps:
        id, ended = "no-step", [log for log in logs if log.scan.lines and "training" in facts][:1]
    elif planned_steps and "target-reached" not in facts:
        earliest = min(last_steps.values())
        id, values = "unfinished", {"step": f"{earliest:,}", "planned": f"{planned_steps:,}"}
        # Steps count from 0.
        ended = [log for log, step in last_steps.items() if step == earliest < planned_steps - 1]
    else:
        return []
    return [_at_the_end(id, log, values) for log in ended]


def _at_the_end(id: str, log: Log, values: dict[str, str]) -> LogFinding:
    finding = new_finding(
        catalogue()[id], log, Moment(log.scan.last_message_line, None, log.scan.phase), values
    )
    return replace(finding, evidence=quote(log.scan.last_message))
