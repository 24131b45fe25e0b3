"""Says why a job or a build failed, from its logs: the root cause first."""

import os
import re
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass, field, replace
from pathlib import Path

from rocm_jax_install.base.console import plain
from rocm_jax_install.base.errors import BadInput, Problem
from rocm_jax_install.base.process import CommandFailed
from rocm_jax_install.logs.reading import STDIN, read_blocks
from rocm_jax_install.logs.scan import Scan
from rocm_jax_install.logs.signatures import Signature, catalogue

UNKNOWN = "unknown"
_ORDER = ("cause", UNKNOWN, "effect", "symptom")
_LOG_NAME = re.compile(r"(\.(log|out|err)(\.\d+)?|^log.*\.txt|^std(out|err))(\.gz)?$")
_RANK_FOLDER = re.compile(r"rank-(\d+)")
# Primus's debug.log holds every line of these.
_PRIMUS_EXTRACTS = ("info.", "warning.", "error.")
_LONGEST_EVIDENCE = 400
_MOST_ADVICE = 2


@dataclass(frozen=True)
class LogFinding:
    """`role` is cause, effect (a fault that a cause may explain), symptom or unknown."""

    id: str
    role: str
    title: str
    fix: str
    file: str
    line: int
    evidence: str
    rank: int | None = None
    ranks: Sequence[int] = ()
    count: int = 1
    traceback: Sequence[str] = ()
    survived: bool = False

    @property
    def known(self) -> bool:
        """Whether this names a fault, and not only the fact that something failed."""
        return self.role in ("cause", "effect")


@dataclass(frozen=True)
class Diagnosis:
    findings: list[LogFinding]
    files: list[str] = field(default_factory=list)
    lines: int = 0
    last_step: int | None = None


class Log:
    """One log. A caller that needs its text too takes `blocks()`, then gives the Log to `judge`: one pass."""

    def __init__(self, source: Path | str) -> None:
        self.name = "stdin" if str(source) == STDIN else str(source)
        own = re.match(r"rank-(\d+)\.log", Path(source).name)
        self.rank = int(own[1]) if own else _rank_of(Path(source))
        self.scan = Scan()
        self._unread = read_blocks(source)

    def blocks(self) -> Iterator[str]:
        """The blocks of `read_blocks` that have not been read yet."""
        for block in self._unread:
            self.scan.feed(block)
            yield block

    def read(self) -> "Log":
        """Scan whatever is left."""
        for _ in self.blocks():
            pass
        self.scan.finish()
        return self


def explain(paths: Iterable[Path | str]) -> list[LogFinding]:
    """The findings in log files, folders of logs, or stdin for "-". A healthy log has none."""
    return diagnose(paths).findings


def explain_lines(lines: Iterable[str], name: str = "output") -> list[LogFinding]:
    """The findings in lines that are already in memory, such as the tail of a failed command."""
    log = Log(name)
    log.scan.feed("".join(line.rstrip("\r\n") + "\n" for line in lines))
    return _merged(_conclude([log]))


def add_causes(problem: Problem) -> None:
    """Add what is known about a failed command, or a failed check, to the details of its error."""
    lines = problem.finished.tail if isinstance(problem, CommandFailed) else problem.details
    for finding in [finding for finding in explain_lines(lines) if finding.known][:_MOST_ADVICE]:
        problem.details += [f"likely cause: {finding.title}", f"  {finding.fix}"]


def diagnose(paths: Iterable[Path | str]) -> Diagnosis:
    findings: list[LogFinding] = []
    files, lines, steps = [], 0, []
    for job in _jobs(paths):
        logs = [Log(source).read() for source in job]
        findings += _conclude(logs)
        files += [log.name for log in logs]
        lines += sum(log.scan.lines for log in logs)
        steps += [log.scan.last_step.step for log in logs if log.scan.last_step]
    if files and not lines:
        findings.append(_absence(catalogue()["empty-log"], files[0], 0, ""))
    return Diagnosis(_merged(findings), files, lines, max(steps, default=None))


def describe(finding: LogFinding) -> list[str]:
    """A finding as lines for people."""
    where = [f"{finding.file}:{finding.line}" if finding.line else finding.file]
    if finding.ranks:
        where.append(f"rank{'s' if len(finding.ranks) > 1 else ''} {_ranges(finding.ranks)}")
    if finding.count > max(1, len(finding.ranks)):
        where.append(f"{finding.count} times")
    if finding.survived:
        where.append("training went on afterwards")
    quoted = [f"  | {line}" for line in finding.traceback or [finding.evidence] if line]
    return [finding.title, f"  at {', '.join(where)}", *quoted, f"  fix: {finding.fix}"]


def _jobs(paths: Iterable[Path | str]) -> list[list[Path | str]]:
    """Each file is judged alone, except that the rank folders of one Primus experiment go together."""
    jobs: dict[Path | str, list[Path | str]] = {}
    for path in paths:
        is_folder = str(path) != STDIN and os.path.isdir(path)
        for file in _logs_under(Path(path)) if is_folder else [Path(path)]:
            job = jobs.setdefault(file.parent.parent.parent if _rank_of(file) is not None else file, [])
            if file not in job:
                job.append(file)
    return list(jobs.values())


def _logs_under(folder: Path) -> list[Path]:
    logs: list[Path] = []
    for parent, _, names in os.walk(folder):
        if _RANK_FOLDER.fullmatch(os.path.basename(parent)) and any(n.startswith("debug.") for n in names):
            names = [name for name in names if not name.startswith(_PRIMUS_EXTRACTS)]
        logs += filter(Path.is_file, (Path(parent, name) for name in names if _LOG_NAME.search(name)))
    if not logs:
        raise BadInput(f"There are no logs under {folder}", hint="Logs end in .log, .out or .err.")
    return sorted(logs, key=lambda log: (_rank_of(log) or 0, log))


def _rank_of(path: Path) -> int | None:
    found = _RANK_FOLDER.fullmatch(path.parent.name)
    return int(found[1]) if found else None


def _conclude(logs: Sequence[Log]) -> list[LogFinding]:
    """What the logs of one job add up to."""
    facts = {id for log in logs for id, _ in log.scan.sightings}
    findings = [finding for log in logs for finding in _sighted(log, facts)]
    if not any(finding.role == "cause" and not finding.survived for finding in findings):
        findings += filter(None, map(_unknown, logs))
    if any(finding.role in ("cause", UNKNOWN) and not finding.survived for finding in findings):
        return [finding for finding in findings if finding.id not in ("hidden-traceback", "exit-status")]
    trained = any(log.scan.last_step for log in logs)
    if "training" in facts and not trained and all(each.role == "effect" for each in findings):
        log = next((log for log in logs if log.scan.lines), logs[0])
        findings.append(_absence(catalogue()["no-step"], log.name, log.scan.lines, log.scan.last_message))
    return findings


def _sighted(log: Log, facts: set[str]) -> Iterable[LogFinding]:
    for (_, title), seen in log.scan.sightings.items():
        signature = seen.signature
        survived = _trained_after(log, seen.last_line, seen.ranks)
        if signature.role == "context" or (signature.fatal and survived):
            continue
        if facts >= {*signature.needs} and facts.isdisjoint(signature.unless):
            yield LogFinding(
                signature.id,
                signature.role,
                plain(title),
                plain(signature.fix.format_map(seen.values)),
                log.name,
                seen.line,
                _evidence(seen.message.strip(), signature.text),
                log.rank if seen.rank is None else seen.rank,
                _ranks(log, seen.ranks),
                seen.count,
                survived=survived and signature.role == "cause",
            )


def _unknown(log: Log) -> LogFinding | None:
    traceback = log.scan.tracebacks.last_unknown()
    if not traceback or _trained_after(log, traceback.line, traceback.ranks):
        return None
    signature = catalogue()[UNKNOWN]
    return LogFinding(
        UNKNOWN,
        UNKNOWN,
        signature.title,
        signature.fix,
        log.name,
        traceback.line,
        _evidence(traceback.exception),
        log.rank if traceback.rank is None else traceback.rank,
        _ranks(log, traceback.ranks),
        traceback.count,
        [_evidence(line) for line in traceback.lines],
    )


def _absence(signature: Signature, file: str, line: int, last_message: str) -> LogFinding:
    return LogFinding(
        signature.id, signature.role, signature.title, signature.fix, file, line, _evidence(last_message)
    )


def _trained_after(log: Log, line: int, ranks: set[int]) -> bool:
    """Another rank's last step proves nothing: its output may simply have arrived later."""
    return log.scan.last_step_line > line and (not ranks or log.scan.last_step_rank in ranks)


def _ranks(log: Log, ranks: set[int]) -> list[int]:
    return sorted(ranks) or ([] if log.rank is None else [log.rank])


def _evidence(message: str, texts: Sequence[str] = ()) -> str:
    message = plain(message).rstrip()
    if len(message) <= _LONGEST_EVIDENCE:
        return message
    start = max(0, max(map(message.find, texts), default=0) - _LONGEST_EVIDENCE // 2)
    return f"{'... ' if start else ''}{message[start : start + _LONGEST_EVIDENCE]} ..."


def _merged(findings: Iterable[LogFinding]) -> list[LogFinding]:
    """One finding for each fault, whichever files and ranks showed it, with the likeliest root first."""
    merged: dict[tuple[str, str], LogFinding] = {}
    for finding in findings:
        key = (finding.id, finding.evidence if finding.id == UNKNOWN else finding.title)
        if first := merged.get(key):
            finding = replace(
                first,
                ranks=sorted({*first.ranks, *finding.ranks}),
                count=first.count + finding.count,
                survived=first.survived and finding.survived,
            )
        merged[key] = finding
    return sorted(merged.values(), key=lambda each: _ORDER.index("effect" if each.survived else each.role))


def _ranges(numbers: Sequence[int]) -> str:
    """0-3, 7 for [0, 1, 2, 3, 7]."""
    present = set(numbers)
    starts = [number for number in numbers if number - 1 not in present]
    ends = [number for number in numbers if number + 1 not in present]
    return ", ".join(str(a) if a == b else f"{a}-{b}" for a, b in zip(starts, ends, strict=True))
