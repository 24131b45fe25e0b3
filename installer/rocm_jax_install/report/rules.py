"""The check blocks of a CVS config, with CVS's defaults. Both layouts share them."""

import re
from typing import Any, Literal

import hyperscan
from pydantic import NonNegativeFloat, PositiveFloat, PositiveInt, field_validator

from rocm_jax_install.base.json_files import Block
from rocm_jax_install.logs.reading import strip_colours

# The signatures that CVS looks for when a config has none of its own.
DEFAULT_ERROR_PATTERNS = {
    "NCCL ERROR": "NCCL ERROR|NCCL timeout|local work queue catastrophic error",
    "GPU HW ERROR": "HW Exception by GPU|GPU Hang|Uncorrectable error|GPU Reset",
    "AssertionError": "AssertionError|ValueError:|JaxStackTrace|During handling of the above exception"
    "|triggered the following exception",
    "rocm Err": "FAILED_PRECONDITION: No visible GPU devices|failed call to hipInit: HIP_ERROR_NoDevice"
    "|librocm reported version is: NOT_FOUND",
    "tensorflow": r"tensorflow\.BarrierError|CoordinationServiceError",
    "resource": "RESOURCE_EXHAUSTED: Out of memory|failed: RESOURCE_EXHAUSTED",
    "segfault": "Segmentation fault|SIGSEGV|core dumped|std::bad_alloc",
}
# These it looks for in every run.
CRASH_PATTERNS = {
    "python crash": r"Traceback \(most recent call last\):|ImportError:|ModuleNotFoundError:"
    "|Fatal Python error:"
}


class ScalingBaseline(Block):
    tokens_per_sec_total: NonNegativeFloat = 0.0
    num_nodes: PositiveInt = 1


class Convergence(Block):
    target_metric: Literal["auto", "train_loss", "eval_loss"] = "auto"
    target_value: float = 0.0


class LossCurve(Block):
    sample_every: int = 10
    milestone_steps: frozenset[int] = frozenset({100, 500, 1000, 5000})
    max_slope: float = 0.0
    enforce: bool = True


class Smoke(Block):
    enabled: bool = True
    steps: PositiveInt = 5
    per_device_batch_size: PositiveInt | PositiveFloat = 1
    max_target_length: PositiveInt = 2048


class CheckpointResume(Block):
    enabled: bool = False
    sweep: str = ""
    steps_before_ckpt: PositiveInt = 6
    steps_after_resume: PositiveInt = 6
    checkpoint_period: PositiveInt = 5
    loss_tolerance: NonNegativeFloat = 0.1
    max_save_seconds: float = 0.0
    max_load_seconds: float = 0.0
    delete_ckpt_dir: bool = True
    smoke_model_overrides: dict[str, Any] = {}


class Rules(Block):
    scaling_baseline: ScalingBaseline = ScalingBaseline()
    convergence: Convergence = Convergence()
    loss_curve: LossCurve = LossCurve()
    smoke: Smoke = Smoke()
    checkpoint_resume: CheckpointResume = CheckpointResume()
    error_patterns: dict[str, str] = {}

    @field_validator("error_patterns")
    @classmethod
    def _compile(cls, patterns: dict[str, str]) -> dict[str, str]:
        for name, pattern in patterns.items():
            try:
                if pattern and re.search(pattern, ""):
                    raise ValueError(f"`{name}` matches every line")
            except re.error as error:
                raise ValueError(f"`{name}` is not a regular expression: {error}") from None
        return patterns


class ErrorPatterns:
    """Finds the first line that shows an error. As in CVS, letter case does not matter."""

    def __init__(self, rules: Rules) -> None:
        named = [*(rules.error_patterns or DEFAULT_ERROR_PATTERNS).items(), *CRASH_PATTERNS.items()]
        self._patterns = [
            (name, re.compile(text, re.MULTILINE | re.IGNORECASE)) for name, text in named if text
        ]
        self._sieve = _sieve([pattern.pattern for _, pattern in self._patterns])

    def search(self, data: bytes) -> str | None:
        """The pattern's name and the line that it matched, in one line or a block of them."""
        if self._sieve:
            hits: list[int] = []
            self._sieve.scan(data, lambda number, *_: hits.append(number))
            if not hits:
                return None
        text = strip_colours(data.decode())
        matches = [(match.start(), name) for name, each in self._patterns if (match := each.search(text))]
        if not matches:
            return None
        position, name = min(matches)
        start = max(text.rfind("\n", 0, position) + 1, position - 200)
        line = text[start : position + 300].partition("\n")[0]
        return f"error pattern `{name}` matched: {line.strip()}"


def _sieve(patterns: list[str]) -> hyperscan.Database | None:
    """Tells a hundred times faster than `re` that a text has no match. None if it cannot read a pattern."""
    flags = hyperscan.HS_FLAG_CASELESS | hyperscan.HS_FLAG_MULTILINE | hyperscan.HS_FLAG_SINGLEMATCH
    flags |= hyperscan.HS_FLAG_PREFILTER | hyperscan.HS_FLAG_UTF8
    database = hyperscan.Database()
    try:
        database.compile([each.encode() for each in patterns], ids=list(range(len(patterns))), flags=flags)
    except hyperscan.error:
        return None
    return database
