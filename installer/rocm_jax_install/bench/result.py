"""The result of a bench or a report. This is the schema of result.json and of `--json`."""

from collections.abc import Iterator
from pathlib import Path
from typing import Literal

from pydantic import BaseModel, ConfigDict, Field, computed_field

from rocm_jax_install.base.errors import BadInput
from rocm_jax_install.base.json_files import read_object, validate
from rocm_jax_install.base.text import MIB
from rocm_jax_install.bench.metrics import Metrics
from rocm_jax_install.bench.series import Curve

FORMAT = 1
FILE_NAME = "result.json"

Status = Literal["PASS", "FAIL", "INCOMPLETE", "N/A", "RECORD"]


class Check(BaseModel):
    name: str
    status: Status
    value: int | float | None = None
    unit: str = ""
    expected: str = ""
    detail: str = ""


class AttemptSummary(BaseModel):
    """One start of a `train` run's ranks. Times are in seconds since the Unix epoch."""

    number: int
    # An ending of attempts.json, or "running" or "unfinished".
    ending: str
    reason: str | None = None
    started: float | None = None
    ended: float | None = None
    startup_seconds: float | None = None
    nodes: list[str] = []
    first_step: int | None = None
    last_step: int | None = None
    steps_kept: int = 0
    # Steps after its last checkpoint, which a later attempt trains again.
    steps_lost: int = 0
    log: str | None = None


class TimeSpent(BaseModel):
    """From the start of the first attempt to the end of the latest. The four parts add up to the total."""

    total_seconds: float
    training_seconds: float
    lost_seconds: float
    # Starting, compiling, saving, evaluating and stalls.
    overhead_seconds: float
    # Between attempts.
    waiting_seconds: float

    @computed_field  # type: ignore[prop-decorator]
    @property
    def training_pct(self) -> float:
        return 100 * self.training_seconds / self.total_seconds if self.total_seconds else 0.0


class Run(BaseModel):
    """A sweep, or another stage of the life cycle. Paths are relative to the result's folder, or absolute."""

    model_config = ConfigDict(arbitrary_types_allowed=True)

    name: str
    skipped: str | None = None
    model: str | None = None
    precision: str | None = None
    nodes: int | None = None
    devices: int | None = None
    steps: int = 0
    seconds: float | None = None
    metrics: Metrics = {}
    checks: list[Check] = []
    warnings: list[str] = []
    # Why it failed or stopped, as `explain` says it.
    causes: list[str] = []
    attempts: list[AttemptSummary] = []
    time: TimeSpent | None = None
    log: str | None = None
    plot: str | None = None
    excerpt: str = Field(default="", exclude=True)
    curve: Curve | None = Field(default=None, exclude=True)
    picture: bytes = Field(default=b"", exclude=True)

    @computed_field  # type: ignore[prop-decorator]
    @property
    def status(self) -> Literal["PASS", "FAIL", "INCOMPLETE", "SKIPPED"]:
        if any(check.status == "FAIL" for check in self.checks):
            return "FAIL"
        if any(check.status == "INCOMPLETE" for check in self.checks):
            return "INCOMPLETE"
        return "SKIPPED" if self.skipped else "PASS"


class Change(BaseModel):
    sweep: str
    metric: str
    before: float
    after: float
    percent: float
    verdict: Literal["slower", "faster", "same"]


class VersionChange(BaseModel):
    name: str
    before: str | None
    after: str | None


class Comparison(BaseModel):
    earlier: str
    changes: list[Change]
    versions: list[VersionChange]
    notes: list[str]


class Result(BaseModel):
    format: int = FORMAT
    title: str
    created: str
    complete: bool = True
    machine: str | None = None
    gpu: str | None = None
    architecture: str | None = None
    thresholds: str | None = None
    notes: list[str] = []
    stages: list[Run] = []
    sweeps: list[Run] = []
    versions: dict[str, str] = {}
    comparison: Comparison | None = None

    @computed_field  # type: ignore[prop-decorator]
    @property
    def verdict(self) -> Literal["PASS", "FAIL", "INCOMPLETE"]:
        if any(self.failures()):
            return "FAIL"
        return "PASS" if self.complete and not any(self.problems()) else "INCOMPLETE"

    @computed_field  # type: ignore[prop-decorator]
    @property
    def metrics(self) -> Metrics:
        """Those of the first sweep: all that there are, for a single log."""
        return self.sweeps[0].metrics if self.sweeps else {}

    def checks(self) -> Iterator[tuple[Run, Check]]:
        return ((run, check) for run in (*self.stages, *self.sweeps) for check in run.checks)

    def failures(self) -> Iterator[tuple[Run, Check]]:
        return ((run, check) for run, check in self.checks() if check.status == "FAIL")

    def problems(self) -> Iterator[tuple[Run, Check]]:
        """The checks that stand in the way of a PASS."""
        return ((run, check) for run, check in self.checks() if check.status in ("FAIL", "INCOMPLETE"))


def load(source: Path) -> Result:
    """An earlier result, from its file or its folder."""
    path = source / FILE_NAME if source.is_dir() else source
    data = read_object(path, limit=64 * MIB, comments=False)
    if "sweeps" not in data or not isinstance(data.get("format"), int):
        raise BadInput(
            f"{path} is not a result of `bench` or `report`", hint=f"Name their folder, or its {FILE_NAME}."
        )
    if data["format"] > FORMAT:
        raise BadInput(f"{path} has format {data['format']}, from a newer rocm-jax-install", hint="Upgrade.")
    return validate(Result, data, path)
