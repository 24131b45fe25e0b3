"""MAD's perf.csv. An existing file keeps its columns, separator, encoding and line ends."""

import csv
import fcntl
import io
import os
import re
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path

from rocm_jax_install.base.errors import BadInput
from rocm_jax_install.base.text import detect_encoding, spreadsheet_cell
from rocm_jax_install.report import metrics, sweeps
from rocm_jax_install.report.result import Result, RunResult

_HEADER = (
    "model,n_gpus,nnodes,gpus_per_node,training_precision,pipeline,args,tags,docker_file,base_docker,"
    "docker_sha,docker_image,git_commit,machine_name,deployment_type,launcher,gpu_architecture,performance,"
    "metric,relative_change,status,build_duration,test_duration,dataname,data_provider_type,data_size,"
    "data_download_duration,build_number,additional_docker_run_options"
)
_METRICS = {"tok_per_s_per_gpu": metrics.TOKENS, "TFLOPS_per_gpu": metrics.TFLOPS}
_NEEDED = {"model", "performance", "metric"}
_SNIFFED_BYTES = 1 << 16

Row = dict[str, str | float | None]


@dataclass(frozen=True)
class _Layout:
    columns: Sequence[str] = tuple(_HEADER.split(","))
    separator: str = ","
    encoding: str = "utf-8"
    line_end: str = "\n"


def check(path: Path) -> None:
    """Fail now, and not after hours of training, if rows cannot be added to this file."""
    if path.exists():
        with path.open("r+b") as file:
            _layout(path, file.read(_SNIFFED_BYTES))


def append(path: Path, result: Result, runs: Sequence[RunResult]) -> None:
    path.parent.mkdir(parents=True, exist_ok=True)
    with path.open("a+b", buffering=0) as file:
        fcntl.lockf(file, fcntl.LOCK_EX)
        file.seek(0)
        layout = _layout(path, file.read(_SNIFFED_BYTES))
        text = io.StringIO()
        if layout is None:
            layout = _Layout()
            file.truncate(0)
            text.write(_HEADER + layout.line_end)
        else:
            file.seek(-len("\n".encode(layout.encoding)), os.SEEK_END)
            if file.read().decode(layout.encoding, "replace") not in "\r\n":
                text.write(layout.line_end)
        writer = csv.writer(text, delimiter=layout.separator, lineterminator=layout.line_end)
        for row in (row for run in runs for row in _rows(result, run)):
            writer.writerow(_cell(row.get(column)) for column in layout.columns)
        size, data = file.seek(0, os.SEEK_END), text.getvalue().encode(layout.encoding, "replace")
        try:
            while data:
                data = data[file.write(data) :]
        except OSError as error:
            # Half a row would spoil the file for its other readers.
            file.truncate(size)
            error.filename = str(path)
            raise


def _layout(path: Path, start: bytes) -> _Layout | None:
    """None for a file with nothing in it."""
    encoding = detect_encoding(start[:4])
    text = start.decode(encoding, "replace")
    if not text.strip():
        return None
    # A codec that reads a byte order mark would write another, so ours is that of the bytes after it.
    encoding = detect_encoding(start[len("".encode(encoding)) :][:4])
    line_end = re.search(r"\r\n|\n|\r|$", text)
    for line in text.splitlines()[:10]:
        for separator in ",;\t":
            cells = next(csv.reader([line.replace("\0", "")], delimiter=separator, skipinitialspace=True), [])
            columns = [cell.strip().lower() for cell in cells]
            if _NEEDED.issubset(columns):
                return _Layout(
                    columns, separator, encoding.removesuffix("-sig"), (line_end and line_end[0]) or "\n"
                )
    raise BadInput(
        f"{path} is not a MAD perf.csv: it has no header with model, performance and metric",
        hint="Name another file with --perf-csv.",
    )


def _rows(result: Result, run: RunResult) -> list[Row]:
    status = {"PASS": "SUCCESS", "SKIPPED": "SKIPPED"}.get(run.status, "FAILURE")
    changes = result.comparison.changes if result.comparison else []
    relative = {change.metric: change.percent / 100 for change in changes if change.sweep == run.name}
    shared: Row = {
        "model": f"{run.model or 'maxtext_run'}_{sweeps.slug(run.name)}",
        "n_gpus": run.devices,
        "nnodes": run.nodes,
        "gpus_per_node": run.devices // run.nodes if run.devices and run.nodes else None,
        "training_precision": run.precision,
        "args": run.name,
        "tags": "jax,maxtext",
        "machine_name": result.machine,
        "launcher": "rocm-jax-install",
        "gpu_architecture": result.architecture,
        "status": status,
        "test_duration": run.seconds,
    }
    # To MAD an empty figure means a failure, so a figure that a good log lacks gets no row.
    return [
        {
            **shared,
            "metric": metric,
            "performance": run.metrics.get(name),
            "relative_change": relative.get(name),
        }
        for metric, name in _METRICS.items()
        if run.metrics.get(name) is not None or status != "SUCCESS"
    ]


def _cell(value: str | float | None) -> str:
    if isinstance(value, str):
        return spreadsheet_cell(value)
    return "" if value is None else f"{value:.4f}" if isinstance(value, float) else str(value)
