"""Finds the error with which a log ends when no signature knows it, and says what can be told of it."""

import re
from collections.abc import Iterator, Sequence
from dataclasses import replace

from rocm_jax_install.base.console import plain
from rocm_jax_install.logs.findings import LogFinding, new_finding, quote
from rocm_jax_install.logs.log import Log
from rocm_jax_install.logs.origin import origin
from rocm_jax_install.logs.reading import level_of, split_prefix
from rocm_jax_install.logs.scan import LAST_LINES, ErrorLine, Scan, Sighting
from rocm_jax_install.logs.signatures import catalogue
from rocm_jax_install.logs.status_codes import name_for_number
from rocm_jax_install.logs.steps import Moment

_MOST_QUOTED = 8
# In lines: how near the end an error must be, and how near to each other the lines of one failure.
_NEAR_THE_END, _SAME_FAILURE, _SAME_BURST, _NEIGHBOURS = 300, 60, 10, 25
_CONTINUED = re.compile(r"\s|[│├╰]|Caused by|Status: |Details: ")
# Slurm has its say after any program's error.
_LAUNCHER = re.compile(r"\b(?:srun|slurmstepd)\S*: ")


def in_traceback(log: Log, faults: Sequence[Sighting], symptoms: Sequence[Sighting]) -> LogFinding | None:
    """The last traceback, unless one of the known faults explains it."""
    traceback = log.scan.tracebacks.last_unknown()
    if not traceback or log.scan.trained_after(traceback.moment, traceback.ranks):
        return None
    # A message of several lines, or an exception that wraps another, has its cause nearby.
    nearby = [seen for seen in faults if seen.last_line >= traceback.line - _SAME_FAILURE]
    if any(seen.signature.role == "cause" and not seen.only_warned for seen in nearby):
        return None
    # Without its exception, a traceback says less than whatever came just before it.
    nearby += [seen for seen in symptoms if 0 < traceback.line - seen.last_line < _SAME_FAILURE]
    if traceback.cut_short and (nearby or any(_leads_to(each, traceback.line) for each in log.scan.errors)):
        return None
    rest = list(_continuation(log.scan, traceback.line, traceback.rank))
    earlier = traceback.earlier_exceptions
    exception = earlier[-1] if traceback.cut_short and earlier else traceback.exception
    lines = [" ".join([exception, *rest]), *earlier]
    finding = _described(log, traceback.moment, traceback.rank, lines, traceback.frames)
    return replace(
        finding,
        evidence=quote(exception),
        ranks=sorted(traceback.ranks) or finding.ranks,
        count=traceback.count,
        traceback=[quote(line) for line in (*traceback.lines, *rest)],
    )


def in_last_lines(log: Log, symptoms: Sequence[Sighting], started: bool) -> LogFinding | None:
    """The last burst of lines that read like errors."""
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
    later = [each for each in burst if each.moment.line > main.moment.line]
    rest = list(_continuation(log.scan, main.moment.line, main.rank))
    lines = [" ".join([main.whole, *rest]), *(each.whole for each in (*later, *burst))]
    finding = _described(log, main.moment, main.rank, lines)
    messages = (main.message, *rest, *(each.message for each in later))
    quoted = list(dict.fromkeys(quote(each.strip()) for each in messages))[:_MOST_QUOTED]
    return replace(finding, evidence=quoted[0], traceback=quoted if quoted[1:] else ())


def _leads_to(error: ErrorLine, line: int) -> bool:
    return error.kind != "weak" and 0 < line - error.moment.line < _SAME_FAILURE


def _is_final(error: ErrorLine, scan: Scan, started: bool) -> bool:
    ranks = set() if error.rank is None else {error.rank}
    if scan.trained_after(error.moment, ranks) or scan.last_line_of("succeeded") > error.moment.line:
        return False
    if scan.ends_in_progress and error.kind != "exception":
        return False
    distance = scan.last_message_line - error.moment.line
    if error.kind == "weak":
        return distance < LAST_LINES
    return bool(error.moment.step) or distance < (LAST_LINES if started else _NEAR_THE_END)


def _continuation(scan: Scan, line: int, rank: int | None) -> Iterator[str]:
    """The rest of a message of several lines: what is indented under it, or follows its colon."""
    announced = scan.ending.get(line, "").rstrip().endswith(":")
    for number in range(line + 1, line + _MOST_QUOTED):
        writer, message = split_prefix(scan.ending.get(number, ""))
        if writer != rank or not message.strip():
            continue
        if not (announced or _CONTINUED.match(message)):
            return
        announced = message.rstrip().endswith(":")
        yield message


def _neighbours(scan: Scan, line: int) -> list[str]:
    """The lines around one, the nearest first, without those that belong to the run's normal course."""
    before = range(line - 1, max(line - _NEIGHBOURS, scan.last_step_line), -1)
    numbers = sorted([*before, *range(line + 1, line + _MOST_QUOTED)], key=lambda each: abs(each - line))
    texts = (scan.ending.get(number) for number in numbers)
    return [text for text in texts if text and not level_of(text) and not _LAUNCHER.search(text)]


def _described(
    log: Log, moment: Moment, rank: int | None, lines: Sequence[str], frames: Sequence[str] = ()
) -> LogFinding:
    """Name the component and the class of an error. Its own message is the first of the lines."""
    finding = new_finding(catalogue()["unknown"], log, moment, {}, rank)
    code = name_for_number(lines[0])
    neighbours = _neighbours(log.scan, moment.line)
    component = catalogue().component(code) or origin(lines, frames) or catalogue().component(*neighbours)
    kind = None if code else catalogue().kind(*lines, around="\n".join([*frames, *neighbours]))
    if not component:
        return replace(finding, title=kind.title, fix=kind.fix) if kind else finding
    name, caller = plain(component.name), origin([""], frames)
    called = f", under {plain(caller.name)}" if caller and caller.pattern and caller != component else ""
    if kind:
        title = f"{kind.title} (reported by {name}{called})"
    else:
        title = f"The cause is unknown; {name} reported{code or ' this error'}{called}"
    return replace(finding, title=title, fix=(kind or component).fix, component=name)
