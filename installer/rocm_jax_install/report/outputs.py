"""Writes a result in all its forms, for `bench` and `report` alike."""

import base64
from dataclasses import dataclass
from pathlib import Path

from rocm_jax_install.base import console, files
from rocm_jax_install.base.errors import BadInput
from rocm_jax_install.base.text import format_duration
from rocm_jax_install.report import compare, junit, metrics, perf_csv, plots, summary, sweeps, thresholds
from rocm_jax_install.report import result as results
from rocm_jax_install.report.result import Result, RunResult

PAGE, _JUNIT, _PLOTS = "report.html", "junit.xml", "loss-[0-9]*-*.png"


def earlier_result(folder: Path) -> Result | None:
    """The result in a folder that we are about to write to. Refuses if we would replace anything else."""
    hint = "Name another --out."
    if not files.can_write(folder):
        raise BadInput(f"Cannot write to {folder}", hint=hint)
    try:
        earlier = results.load(folder) if (folder / results.FILE_NAME).exists() else None
    except BadInput as error:
        raise BadInput(f"{error.summary}; it would be replaced", hint=hint) from None
    ours = {results.FILE_NAME, PAGE, _JUNIT, *(run.plot for run in earlier.sweeps)} if earlier else set()
    for pattern in (results.FILE_NAME, PAGE, _JUNIT, _PLOTS):
        for path in folder.glob(pattern):
            if path.name not in ours:
                raise BadInput(f"{path} is not from `bench` or `report`, and would be replaced", hint=hint)
    return earlier


@dataclass
class Outputs:
    """The optional outputs. They are checked on construction, so that a bad path fails before training."""

    perf_csv: Path | None = None
    against: Path | None = None
    record: Path | None = None
    margin_percent: float = 5.0

    def __post_init__(self) -> None:
        self.earlier = results.load(self.against) if self.against else None
        if self.perf_csv:
            perf_csv.check(self.perf_csv)
        if self.record and self.record.exists():
            raise BadInput(f"--record would replace {self.record}", hint="Remove it, or name another file.")

    def add_comparison(self, result: Result) -> None:
        if self.earlier and self.against:
            result.comparison = compare.compare(result, self.earlier, self.against)

    def add_rows(self, folder: Path | None, result: Result, runs: list[RunResult]) -> None:
        if path := self.perf_csv or (folder and folder / "perf.csv"):
            perf_csv.append(path, result, runs)

    def record_thresholds(self, result: Result) -> None:
        if self.record and result.verdict == "PASS":
            thresholds.record(self.record, result, self.margin_percent)
            console.say(f"Recorded thresholds in {self.record}")
        elif self.record:
            console.warn(
                f"{self.record} was not written: thresholds are recorded only from a run that passes"
            )


def as_json(result: Result) -> str:
    return result.model_dump_json(indent=2)


def write(folder: Path, result: Result) -> None:
    """The result goes first, as it is what shows the other files to be ours."""
    earlier = earlier_result(folder)
    contents: dict[str, bytes] = {}
    for number, run in enumerate(result.sweeps, 1):
        if run.history and not run.picture:
            run.picture = plots.draw(run, run.history)
        if run.picture:
            run.plot = f"loss-{number}-{sweeps.slug(run.name)}.png"
            contents[run.plot] = run.picture
    contents[_JUNIT] = junit.render(result).encode(errors="replace")
    contents[PAGE] = _page(result).encode(errors="replace")
    folder.mkdir(parents=True, exist_ok=True)
    earlier_plots = {run.plot for run in earlier.sweeps} if earlier else set()
    for path in folder.glob(_PLOTS):
        if path.name in earlier_plots:
            path.unlink()
    files.write_atomically(folder / results.FILE_NAME, f"{as_json(result)}\n".encode(errors="replace"))
    for name, content in contents.items():
        files.write_atomically(folder / name, content)


def _page(result: Result) -> str:
    import jinja2

    environment = jinja2.Environment(
        loader=jinja2.FileSystemLoader(Path(__file__).parent),
        autoescape=True,
        undefined=jinja2.StrictUndefined,
        trim_blocks=True,
        lstrip_blocks=True,
    )
    environment.filters |= {
        "duration": format_duration,
        "number": metrics.format_number,
        "base64": lambda data: base64.b64encode(data).decode(),
    }
    return environment.get_template("report.html.j2").render(result=result, summary=summary, names=metrics)
