"""One thing that a log shows to be wrong: how findings are merged, ordered and worded."""

import re
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, replace

from rocm_jax_install.base.console import plain
from rocm_jax_install.logs.log import Log
from rocm_jax_install.logs.scan import MOST_REPEATS
from rocm_jax_install.logs.signatures import Signature, catalogue
from rocm_jax_install.logs.steps import Moment

_LONGEST_EVIDENCE = 400
_ORDER = ("cause", "unknown", "effect", "symptom", "warning")
_PHASES = {
    "start-up": "during start-up",
    "compiling": "while compiling",
    "training": "while training",
    "saving": "while saving a checkpoint",
}


@dataclass(frozen=True)
class LogFinding:
    """`role` is cause, effect (a fault that a cause may explain), symptom, unknown or warning.

    `step` is the last one before the line. `survived` means that training went on afterwards.
    """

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
    phase: str | None = None
    step: int | None = None
    component: str | None = None

    @property
    def known(self) -> bool:
        """Whether this names a fault, and not only the fact that something failed."""
        return self.role in ("cause", "effect")

    @property
    def signature(self) -> Signature:
        return catalogue()[self.id]

    @property
    def is_warning(self) -> bool:
        """Whether the run could pass in spite of it."""
        return self.role == "warning" or self.survived


def new_finding(
    signature: Signature,
    log: Log,
    moment: Moment,
    values: dict[str, str],
    rank: int | None = None,
    ranks: set[int] | None = None,
) -> LogFinding:
    rank = log.rank if rank is None else rank
    if not ranks:
        ranks = set() if rank is None else {rank}
    return LogFinding(
        signature.id,
        signature.role,
        plain(signature.title.format_map(values)).rstrip(),
        plain(signature.fix.format_map(values)),
        log.name,
        moment.line,
        "",
        rank,
        sorted(ranks),
        phase=moment.phase,
        step=moment.step.step if moment.step else None,
    )


def quote(message: str, texts: Sequence[str] = ()) -> str:
    """The message, fit to show. Of a long one, the part around one of the texts."""
    message = plain(message).rstrip()
    if len(message) <= _LONGEST_EVIDENCE:
        return message
    start = max(0, max(map(message.find, texts), default=0) - _LONGEST_EVIDENCE // 2)
    return f"{'... ' if start else ''}{message[start : start + _LONGEST_EVIDENCE]} ..."


def merged(findings: Iterable[LogFinding]) -> list[LogFinding]:
    """One finding for each fault, whichever files and ranks showed it, with the likeliest root first."""
    faults: dict[tuple[str, str, bool], LogFinding] = {}
    for finding in findings:
        wording = re.sub(r"0x\w+|\d+", "", finding.evidence) if finding.id == "unknown" else finding.title
        key = (finding.id, wording, finding.survived)
        if first := faults.get(key):
            ranks = sorted({*first.ranks, *finding.ranks})
            finding = replace(first, ranks=ranks, count=first.count + finding.count)
        faults[key] = finding
    return sorted(faults.values(), key=_priority)


def _priority(finding: LogFinding) -> tuple[bool, int, bool, int]:
    """Causes and effects keep the order of the log; symptoms take that of the catalogue."""
    signature = finding.signature
    place = catalogue().signatures.index(signature) if finding.role == "symptom" else 0
    return finding.is_warning, _ORDER.index(finding.role), signature.lead and finding.known, place


def describe(finding: LogFinding) -> list[str]:
    """A finding as lines for people."""
    where = [f"{finding.file}:{finding.line}" if finding.line else finding.file]
    if finding.ranks:
        where.append(name_ranks(finding.ranks))
    if finding.count > max(1, len(finding.ranks)):
        times = f"{finding.count:,} times"
        where.append(f"at least {times}" if finding.count >= MOST_REPEATS else times)
    if finding.phase:
        where.append(_PHASES[finding.phase])
    if finding.step is not None:
        where.append(f"after step {finding.step}")
    if finding.survived:
        where.append("training went on afterwards")
    quoted = [f"  | {line}" for line in finding.traceback or [finding.evidence] if line]
    return [finding.title, f"  at {', '.join(where)}", *quoted, f"  fix: {finding.fix}"]


def name_ranks(ranks: Sequence[int]) -> str:
    """For [0, 1, 2, 3, 7]: ranks 0-3, 7."""
    present = set(ranks)
    starts = [rank for rank in ranks if rank - 1 not in present]
    ends = [rank for rank in ranks if rank + 1 not in present]
    ranges = ", ".join(str(a) if a == b else f"{a}-{b}" for a, b in zip(starts, ends, strict=True))
    return f"ranks {ranges}" if len(ranks) > 1 else f"rank {ranges}"
