"""Usage: python through_primus.py CHECKOUT CONFIG

Runs `primus-cli direct` so that it installs nothing, and writes nothing that another user or job could meet.
It works in this file's folder, which is private and goes with the run: Primus writes tokens into its logs.
"""

import json
import os
import shutil
import subprocess
import sys
from pathlib import Path

HERE = Path(__file__).resolve().parent
WORK = HERE / "work"
WRITTEN_BY_PRIMUS = ("data", "logs", "output")
TRACEBACK_LINES = 200


def mirror_checkout(checkout: Path) -> None:
    """The scripts under runner/ write into the folder that they really lie in, so they are copied."""
    shutil.rmtree(WORK, ignore_errors=True)
    shutil.copytree(checkout / "runner", WORK / "runner", copy_function=shutil.copyfile)
    for folder, _, _ in os.walk(WORK):
        os.chmod(folder, 0o700)
    shutil.copyfile(checkout / "primus-cli", WORK / "primus-cli")
    for entry in checkout.iterdir():
        if entry.name not in WRITTEN_BY_PRIMUS and not (WORK / entry.name).exists():
            (WORK / entry.name).symlink_to(entry)


def prepare_host(generation: Path) -> None:
    """Primus runs pip at every launch, and dpkg-query and apt-get on several nodes. It expects a ROCm."""
    tools = WORK / ".tools"
    tools.mkdir()
    refusal = 'echo "${0##*/}: nothing is installed at launch" >&2; exit 1'
    absent = {"dpkg-query": "exit 1", "rocm-smi": "exit 0"}
    scripts = {"apt": refusal, "apt-get": refusal}
    for name, script in (scripts | {name: absent[name] for name in absent if not shutil.which(name)}).items():
        (tools / name).write_text(f"#!/bin/sh\n{script}\n")
        (tools / name).chmod(0o755)
    os.environ.update(
        PATH=f"{tools}:{os.environ['PATH']}",
        PIP_CACHE_DIR=str(WORK / "data/pip"),
        PIP_CONSTRAINT=(generation / "constraints.txt").as_uri(),
        PIP_DISABLE_PIP_VERSION_CHECK="1",
        PIP_DRY_RUN="1",
        PIP_NO_INDEX="1",
        PYTHONDONTWRITEBYTECODE="1",
    )
    # Both folders must exist. The cpu release has no ROCm, and its MaxText is a wheel.
    (WORK / ".empty/lib").mkdir(parents=True)
    for name, part in {"ROCM_HOME": "rocm", "MAXTEXT_PATH": "maxtext"}.items():
        if not (generation / part).exists():
            os.environ[name] = str(WORK / ".empty")


def show_hidden_tracebacks() -> None:
    """Primus writes a Python traceback to debug.log alone."""
    for log in sorted(WORK.glob("output/**/rank-*/debug.log")):
        lines = log.read_text(errors="replace").splitlines()[-TRACEBACK_LINES:]
        start = next((index for index, line in enumerate(lines) if "Traceback (most recent" in line), None)
        print(
            f"From Primus's {log.parent.name}/{log.name}:",
            *lines[-20 if start is None else start :],
            sep="\n",
        )


def main(checkout: Path, config: Path) -> int:
    mirror_checkout(checkout)
    prepare_host(checkout.parent)
    job = json.loads((HERE / "job.json").read_text())
    job["values"] = {name: os.environ[name] for name in job["kept"] if name in os.environ}
    (HERE / "job.json").write_text(json.dumps(job))
    command = ["bash", "primus-cli", "direct", "--script", str(HERE / "start.py")]
    for name, value in job["values"].items():
        command += ["--env", f"{name}={value}".replace("\n", " ")]
    # The default is one file in /tmp, for all users and jobs.
    command += ["--", "train", "pretrain", "--config", str(config), "--patch_args", str(WORK / "patch_args")]
    code = subprocess.call(command, cwd=WORK)
    if code:
        show_hidden_tracebacks()
    return 128 - code if code < 0 else code


if __name__ == "__main__":
    sys.exit(main(*map(Path, sys.argv[1:])))
