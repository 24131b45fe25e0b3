"""MLPerf's reference convergence points: did the runs converge faster than chance allows?"""

import itertools
import math
import statistics
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Annotated

from pydantic import AliasChoices, Field, PositiveFloat, PositiveInt

from rocm_jax_install.base.errors import BadInput
from rocm_jax_install.base.json_files import Block, read_object, validate

_CONFIDENCE = 0.95


class _Record(Block):
    benchmark: str = Field(alias="Benchmark")
    batch_size: PositiveInt = Field(alias="BS")
    samples: Annotated[list[PositiveFloat], Field(min_length=3)] = Field(
        validation_alias=AliasChoices("samples to converge", "Epochs to converge")
    )


@dataclass(frozen=True)
class Reference:
    batch_size: int
    mean: float
    deviation: float
    count: int


@dataclass(frozen=True)
class RcpCheck:
    passed: bool
    reason: str
    submission_mean: float
    reference_mean: float | None = None
    minimum: float | None = None
    factor: float | None = None


def trimmed(values: Sequence[float], dropped: int) -> list[float]:
    """The values in order, without the `dropped` lowest and highest."""
    return sorted(values)[dropped : len(values) - dropped]


def read_references(path: Path, benchmark: str, dropped: int) -> list[Reference]:
    records = validate(dict[str, _Record], read_object(path), path).values()
    # Training 3.1's references abbreviate the name.
    names = {benchmark, "sd"} if benchmark == "stable_diffusion" else {benchmark}
    ours = [record for record in records if record.benchmark in names]
    if not ours:
        others = ", ".join(sorted({record.benchmark for record in records})) or "nothing"
        raise BadInput(f"{path} has references for {others}, but the logs are of {benchmark}")
    references = {}
    for record in ours:
        kept = trimmed(record.samples, dropped)
        if not kept:
            raise BadInput(f"{path} has too few reference runs for batch size {record.batch_size}")
        references[record.batch_size] = Reference(
            record.batch_size, statistics.fmean(kept), statistics.pstdev(record.samples), len(kept)
        )
    return [references[size] for size in sorted(references)]


def check(
    references: list[Reference], batch_size: int, submission_mean: float, runs: int, allowance: int = 0
) -> RcpCheck:
    """The pruned pass of MLCommons' checker. `runs` and `allowance` are the benchmark's."""
    references = _pruned(references)
    above = [reference for reference in references if reference.batch_size >= batch_size]
    below = [reference for reference in references if reference.batch_size < batch_size]
    if not above:
        reason = f"batch size {batch_size} is above the largest reference, {below[-1].batch_size}"
        return RcpCheck(False, reason, submission_mean)
    if above[0].batch_size == batch_size or not below:
        reference, source = above[0], f"the reference for batch size {above[0].batch_size}"
    else:
        reference = _between(below[-1], above[0], batch_size, 2 * runs)
        source = f"the references for batch sizes {below[-1].batch_size} and {above[0].batch_size}"
    counted = runs - 2
    margin = reference.deviation * math.sqrt(1 / reference.count + 1 / counted)
    minimum = reference.mean - student_quantile(_CONFIDENCE, max(reference.count + counted - 2, 1)) * margin
    minimum -= allowance
    if submission_mean < minimum:
        reason = f"the runs converged faster than is allowed by {source}"
        return RcpCheck(False, reason, submission_mean, reference.mean, minimum)
    factor = max(1.0, reference.mean / submission_mean)
    return RcpCheck(True, f"against {source}", submission_mean, reference.mean, minimum, factor)


def _between(low: Reference, high: Reference, batch_size: int, count: int = 0) -> Reference:
    share = (batch_size - low.batch_size) / (high.batch_size - low.batch_size)
    mean = low.mean + share * (high.mean - low.mean)
    return Reference(batch_size, mean, low.deviation + share * (high.deviation - low.deviation), count)


def _pruned(references: list[Reference]) -> list[Reference]:
    """Without batches below the fastest-converging one, and points slower than their neighbours suggest."""
    fastest = min(references, key=lambda reference: reference.mean)
    first, *rest = references[references.index(fastest) :]
    kept = [first]
    for middle, following in itertools.pairwise(rest):
        if middle.mean <= _between(kept[-1], following, middle.batch_size).mean:
            kept.append(middle)
    return kept + rest[-1:]


def student_quantile(probability: float, freedom: int) -> float:
    """Student's t above the median, by bisection. SciPy would add 100 MB for this one number."""
    low, high = 0.0, math.pi / 2
    for _ in range(60):
        angle = (low + high) / 2
        low, high = (angle, high) if _central_mass(angle, freedom) < 2 * probability - 1 else (low, angle)
    return math.sqrt(freedom) * math.tan(low)


def _central_mass(angle: float, freedom: int) -> float:
    """P(|T| < sqrt(freedom) tan(angle)): Abramowitz and Stegun, 26.7.3 and 26.7.4."""
    odd = freedom % 2
    total, term = 0.0, math.cos(angle) if odd else 1.0
    for power in range(odd, freedom - 1, 2):
        total += term
        term *= math.cos(angle) ** 2 * (power + 1) / (power + 2)
    return 2 / math.pi * (angle + math.sin(angle) * total) if odd else math.sin(angle) * total
