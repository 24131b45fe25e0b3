"""The result of a bench or a report. This is the schema of result.json and of `--json`."""

import datetime
from collections.abc import Iterator
from pathlib import Path
from typing import Literal

from pydantic import BaseModel, Field, InstanceOf, computed_field

from rocm_jax_install.base.errors import BadInput
from rocm_jax_install.base.json_files import read_object, validate
from rocm_jax_install.base.text import MIB
from rocm_jax_install.manifests.record import Installed
from rocm_jax_install.report.metrics import Metrics, Trend
from rocm_jax_install.runs.steps import History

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

    @property
    def is_of_metric(self) -> bool:
        """Only a metric's name has a dot."""
        return "." in self.name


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


class RunResult(BaseModel):
    """A sweep, or another stage of the life cycle. Paths are relative to the result's folder, or absolute."""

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
    history: InstanceOf[History] | None = Field(default=None, exclude=True)
    trend: InstanceOf[Trend] | None = Field(default=None, exclude=True)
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
    # None in the results of earlier releases.
    command: Literal["bench", "report"] | None = None
    title: str
    created: str = Field(
        default_factory=lambda: datetime.datetime.now().astimezone().isoformat("T", "seconds")
    )
    complete: bool = True
    machine: str | None = None
    gpu: str | None = None
    architecture: str | None = None
    thresholds: str | None = None
    notes: list[str] = []
    stages: list[RunResult] = []
    sweeps: list[RunResult] = []
    versions: dict[str, str] = {}
    comparison: Comparison | None = None

    @computed_field  # type: ignore[prop-decorator]
    @property
    def verdict(self) -> Literal["PASS", "FAIL", "INCOMPLETE"]:
        if any(check.status == "FAIL" for _, check in self.checks()):
            return "FAIL"
        return "PASS" if self.complete and not any(self.problems()) else "INCOMPLETE"

    @computed_field  # type: ignore[prop-decorator]
    @property
    def metrics(self) -> Metrics:
        """Those of the first sweep: all that there are, for a single log."""
        return self.sweeps[0].metrics if self.sweeps else {}

    @property
    def runs(self) -> list[RunResult]:
        return [*self.stages, *self.sweeps]

    def checks(self) -> Iterator[tuple[RunResult, Check]]:
        return ((run, check) for run in self.runs for check in run.checks)

    def problems(self) -> Iterator[tuple[RunResult, Check]]:
        """The checks that stand in the way of a PASS."""
        return ((run, check) for run, check in self.checks() if check.status in ("FAIL", "INCOMPLETE"))


def versions_of(installed: Installed) -> dict[str, str]:
    versions = {
        "release": installed.release,
        "host kernel": installed.host.kernel,
        "host system": installed.host.distribution,
    }
    packages = {package.name: package.version for package in installed.packages}
    for name, part in installed.components.items():
        described = (part.version, part.commit and part.commit[:12], part.route == "source" and "from source")
        text = ", ".join(word for word in described if word) or part.route
        if text != packages.get(name):
            versions[f"component {name}"] = text
    return versions | packages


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
