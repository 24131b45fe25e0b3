"""Outcomes of checks, and the file of JSON lines that they go to."""

import json
import math
import re
import traceback
from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Literal, TextIO

Status = Literal["passed", "failed", "warning", "skipped"]

LONGEST_DETAIL = 800
GPU_TAKEN = re.compile(
    r"RESOURCE_EXHAUSTED|out.?of.?memory|busy or unavailable"
    r"|/dev/(kfd|dri|nvidia).*(permission denied|not permitted)",
    re.IGNORECASE,
)


class GpusUnavailable(Exception):
    """The GPUs are busy or not ours to open, which says nothing about the install."""


@dataclass(frozen=True)
class CheckResult:
    status: Status
    detail: str
    metrics: dict[str, float] = field(default_factory=dict)


def describe(error: BaseException) -> str:
    return f"{type(error).__name__}: {error}"


class Report:
    """Flushes every line, so that the reader can blame a hang or a crash on the check that had started."""

    def __init__(self, file: TextIO) -> None:
        self._file = file

    def check(self, name: str, run: Callable[[], CheckResult], device: int | None = None) -> CheckResult:
        """Run one check. An exception fails that check alone, unless it is GpusUnavailable."""
        self._write({"started": name})
        try:
            outcome = run()
        except GpusUnavailable:
            raise
        except Exception as error:
            traceback.print_exc()
            outcome = CheckResult("failed", describe(error))
        self._write(
            {
                "name": name,
                "status": outcome.status,
                "detail": " ".join(outcome.detail.split())[:LONGEST_DETAIL],
                "device": device,
                "metrics": {
                    key: float(value) for key, value in outcome.metrics.items() if math.isfinite(value)
                },
            }
        )
        return outcome

    def skip(self, name: str, reason: str) -> None:
        self.check(name, lambda: CheckResult("skipped", reason))

    def finish(self) -> None:
        self._write({"finished": True})

    def _write(self, line: dict[str, object]) -> None:
        print(json.dumps(line), file=self._file, flush=True)
