"""Reasons from the course of a run's logs: which of the lines that a scan kept explain how it ended."""

import math
from collections.abc import Iterator, Sequence
from dataclasses import replace

from rocm_jax_install.base.console import plain
from rocm_jax_install.logs.findings import LogFinding, merged
from rocm_jax_install.logs.origin import origin
from rocm_jax_install.logs.scan import ErrorLine, Scan, Sighting
from rocm_jax_install.logs.signatures import Signature, catalogue
from rocm_jax_install.logs.sources import Log
from rocm_jax_install.logs.status_codes import name_for_number
from rocm_jax_install.logs.steps import Moment

_LONGEST_EVIDENCE, _MOST_QUOTED = 400, 6
# Ranks wait for each other at every step, so their step lines lie no further apart.
_RANK_SKEW = 2
_DIVERGED_BY = 5.0
# In lines: how near the end an unknown error must be, and how near to each other the lines of one failure.
_NEAR_THE_END = {"exception": 300, "plain": 300, "weak": 3}
_SAME_FAILURE, _SAME_BURST = 60, 10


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
        findings = [each for each in findings if not catalogue()[each.id].vague]
    signatures = [catalogue()[each.id] for each in findings if not each.is_warning]
    if all(each.lasting for each in signatures) and not (trained and signatures):
        findings += _missing_end(logs, facts, planned_steps)
    return merged([*findings, *_silent_ranks(logs, findings)])


def _in_one_log(log: Log, facts: set[str], started: bool) -> list[LogFinding]:
    sighted = list(_sighted(log, facts, started))
    live = [(seen, finding) for seen, finding in sighted if not finding.is_warning]
    causes = [seen for seen, finding in live if finding.role == "cause"]
    unknown = _unknown_traceback(log, causes)
    if not unknown and all(not finding.known or seen.signature.lasting for seen, finding in live):
        unknown = _unknown_error(log, [seen for seen, _ in live], started)
    # A cause that was only a warning yields to an error, unless it is that ROCm did not load.
    has_error = unknown or any(not seen.only_warned for seen in causes)
    doubtful = [
        seen for seen in causes if has_error and seen.only_warned and seen.signature.library != "rocm"
    ]
    findings = [replace(each, role="effect") if seen in doubtful else each for seen, each in sighted]
    return [*findings, unknown] if unknown else findings


def _sighted(log: Log, facts: set[str], started: bool) -> Iterator[tuple[Sighting, LogFinding]]:
    for seen in log.scan.sightings.values():
        signature = seen.signature
        if signature.role == "context" or not facts >= {*signature.needs} or facts & {*signature.unless}:
            continue
        if signature.until and _last_line_of(log.scan, signature.until) > seen.last_line:
            continue
        if any(0 < _last_line_of(log.scan, id) < seen.line for id in signature.after):
            continue
        survived = _survived(seen, log.scan, started)
        if signature.fatal and survived:
            continue
        if seen.moment.phase and seen.moment.phase in signature.during:
            signature = catalogue()[signature.during[seen.moment.phase]]
        finding = _finding(signature, log, seen.moment, seen.values, seen.rank, seen.ranks)
        evidence = _evidence(seen.message.strip(), seen.signature.text)
        finding = replace(finding, line=seen.line, evidence=evidence, count=seen.count, survived=survived)
        # The moment is that of the last repeat, which says little about a line that training outlived.
        outlived = finding.is_warning or signature.lasting
        yield seen, replace(finding, phase=None, step=None) if outlived else finding


def _survived(seen: Sighting, scan: Scan, started: bool) -> bool:
    if seen.signature.lasting or seen.signature.role == "warning":
        return False
    last, planned = scan.last_step, scan.planned_steps
    finished = bool(last and planned and last.step >= planned - 1)
    if seen.signature.lead or seen.only_warned:
        return started or finished or _trained_after(scan, seen.moment, seen.ranks)
    # MaxText logs each step one step late, so one more line can follow what ended the run.
    stopped, before = "Training stopped" in seen.message, seen.moment.step
    if last and before and last.step == before.step + 1 and not finished and (planned or stopped):
        return False
    if stopped and last == scan.first_step:
        return False
    return _trained_after(scan, seen.moment, seen.ranks)


def _unknown_traceback(log: Log, causes: Sequence[Sighting]) -> LogFinding | None:
    traceback = log.scan.tracebacks.last_unknown()
    if not traceback or _trained_after(log.scan, traceback.moment, traceback.ranks):
        return None
    # A message of several lines, or an exception that wraps another, has its cause nearby.
    nearby = traceback.line - _SAME_FAILURE
    if any(seen.last_line >= nearby and not seen.only_warned for seen in causes):
        return None
    finding = _unknown(log, traceback.moment, [traceback.exception], traceback.rank, traceback.frames)
    return replace(
        finding,
        evidence=_evidence(traceback.exception),
        ranks=sorted(traceback.ranks) or finding.ranks,
        count=traceback.count,
        traceback=[_evidence(line) for line in traceback.lines],
    )


def _unknown_error(log: Log, symptoms: Sequence[Sighting], started: bool) -> LogFinding | None:
    """The error with which a log ends, if it has no signature and no traceback."""
    errors = [each for each in log.scan.errors if _is_final(each, log.scan, started)]
    for symptom in symptoms:
        if not (symptom.signature.vague or symptom.signature.lasting):
            # What follows a symptom, or comes from the same component, only repeats it.
            speaker = catalogue().component(symptom.message)
            errors = [each for each in errors if each.moment.line < symptom.line]
            errors = [each for each in errors if not speaker or catalogue().component(each.whole) != speaker]
    errors = [each for each in errors if each.kind != "weak"] or errors
    if not errors:
        return None
    burst = errors[-1:]
    for error in reversed(errors[:-1]):
        if burst[0].moment.line - error.moment.line > _SAME_BURST:
            break
        burst.insert(0, error)
    main = next((each for each in reversed(errors) if each.kind == "exception"), burst[0])
    quoted = [main, *(each for each in burst if each.moment.line > main.moment.line)]
    finding = _unknown(log, main.moment, [each.whole for each in (*quoted, *burst)], main.rank)
    lines = list(dict.fromkeys(_evidence(each.message.strip()) for each in quoted))[:_MOST_QUOTED]
    return replace(finding, evidence=lines[0], traceback=lines if lines[1:] else ())


def _is_final(error: ErrorLine, scan: Scan, started: bool) -> bool:
    ranks = set() if error.rank is None else {error.rank}
    if _trained_after(scan, error.moment, ranks) or _last_line_of(scan, "succeeded") > error.moment.line:
        return False
    follows_the_last_step = error.moment.step and error.kind != "weak"
    window = _NEAR_THE_END["weak" if started else error.kind]
    return bool(follows_the_last_step or scan.last_message_line - error.moment.line < window)


def _divergence(log: Log) -> list[LogFinding]:
    """A loss that ends far above where it began. One that is not finite has a signature."""
    first, last = (step.loss if step else None for step in (log.scan.first_step, log.scan.last_step))
    if first is None or last is None or not max(2 * first, first + _DIVERGED_BY) < last < math.inf:
        return []
    values = {"first": f"{first:g}", "last": f"{last:g}"}
    return [_finding(catalogue()["diverged"], log, Moment(log.scan.last_step_line), values)]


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
    finding = _finding(catalogue()[id], log, Moment(log.scan.last_message_line, None, log.scan.phase), values)
    return replace(finding, evidence=_evidence(log.scan.last_message))


def _trained_after(scan: Scan, moment: Moment, ranks: set[int]) -> bool:
    """A step or two from another rank proves nothing: its output may simply have arrived later."""
    if not scan.last_step or scan.last_step_line <= moment.line:
        return False
    before = moment.step or scan.first_step or scan.last_step
    progress = abs(scan.last_step.step - before.step)
    if ranks and scan.last_step_rank not in ranks:
        return progress > _RANK_SKEW
    return bool(progress or ranks or not moment.step)


def _last_line_of(scan: Scan, id: str) -> int:
    return max((seen.last_line for seen in scan.sightings.values() if seen.signature.id == id), default=0)


def _unknown(
    log: Log, moment: Moment, lines: Sequence[str], rank: int | None, frames: Sequence[str] = ()
) -> LogFinding:
    finding = _finding(catalogue()["unknown"], log, moment, {}, rank)
    code = name_for_number(lines[0])
    if component := catalogue().component(code) or origin(lines, frames):
        title = f"The cause is unknown; {plain(component.name)} reported{code or ' this error'}"
        finding = replace(finding, title=title, fix=component.fix, component=plain(component.name))
    if not code and (kind := catalogue().kind(lines[0])):
        speaker = f" (reported by {finding.component})" if component else ""
        return replace(finding, title=kind.title + speaker, fix=kind.fix)
    return finding


def _finding(
    signature: Signature,
    log: Log,
    moment: Moment,
    values: dict[str, str],
    rank: int | None = None,
    ranks: set[int] | None = None,
) -> LogFinding:
    rank = log.rank if rank is None else rank
    return LogFinding(
        signature.id,
        signature.role,
        plain(signature.title.format_map(values)).rstrip(),
        plain(signature.fix.format_map(values)),
        log.name,
        moment.line,
        "",
        rank,
        sorted(ranks) if ranks else [] if rank is None else [rank],
        phase=moment.phase,
        step=moment.step.step if moment.step else None,
    )


def _evidence(message: str, texts: Sequence[str] = ()) -> str:
    message = plain(message).rstrip()
    if len(message) <= _LONGEST_EVIDENCE:
        return message
    start = max(0, max(map(message.find, texts), default=0) - _LONGEST_EVIDENCE // 2)
    return f"{'... ' if start else ''}{message[start : start + _LONGEST_EVIDENCE]} ..."
