"""Usage: python through_primus.py GENERATION VARIABLE,... CONFIG [KEY=VALUE...]

Runs `primus-cli direct` so that the named variables survive it and nothing is installed. It works in this
file's folder, which is private and goes with the run, because Primus writes tokens into its logs.
"""

import importlib
import os
import re
import subprocess
import sys
from pathlib import Path

WORK = Path(__file__).resolve().with_name("primus")
WRITTEN_BY_PRIMUS = ("data", "logs", "output")
TRACEBACK_LINES = 200
yaml = importlib.import_module("yaml")


def parse(text: str) -> object:
    """As MaxText reads its command line. A path stays the user's, though Primus runs elsewhere."""
    if re.fullmatch(r"[-+]?[\d.]+[eE][-+]?\d+", text):
        return float(text)
    try:
        value = yaml.safe_load(text)
    except yaml.YAMLError:
        value = text
    is_path = isinstance(value, str) and "/" in value and (value.startswith(".") or os.path.exists(value))
    return os.path.abspath(value) if is_path else value


def write_config(original: Path, overrides: list[str]) -> Path:
    """Overrides go into a copy of the config: some versions of Primus pass their arguments through `eval`."""
    config = yaml.safe_load(original.read_bytes())
    trainer = config["modules"]["pre_trainer"]
    trainer["overrides"] = trainer.get("overrides") or {}
    for override in overrides:
        dotted, _, text = override.partition("=")
        *parents, key = dotted.split(".")
        table = trainer["overrides"]
        for parent in parents:
            table = table.setdefault(parent, {})
        table[key] = parse(text)
    if extended := config.get("extends"):
        names = [extended] if isinstance(extended, str) else extended
        config["extends"] = [str(original.parent / name) for name in names]
    copy = WORK / original.name
    copy.write_text(yaml.safe_dump(config, sort_keys=False))
    return copy


def forbid_installing(generation: Path) -> None:
    """Primus runs pip at every launch, and apt-get when there are several nodes."""
    refusals = WORK / ".refusals"
    refusals.mkdir()
    for name in ("apt", "apt-get"):
        (refusals / name).write_text(
            f'#!/bin/sh\necho "{name}: nothing is installed at launch" >&2\nexit 1\n'
        )
        (refusals / name).chmod(0o755)
    os.environ.update(
        PATH=f"{refusals}:{os.environ['PATH']}",
        PIP_CONSTRAINT=(generation / "constraints.txt").as_uri(),
        PIP_DISABLE_PIP_VERSION_CHECK="1",
        PIP_DRY_RUN="1",
        PIP_NO_INDEX="1",
    )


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


def main(generation: str, kept: str, config: str, *overrides: str) -> int:
    checkout = Path(generation, "Primus")
    # Primus expects to run in its checkout, which is the user's and may be read-only.
    WORK.mkdir()
    for entry in checkout.iterdir():
        if entry.name not in WRITTEN_BY_PRIMUS:
            (WORK / entry.name).symlink_to(entry)
    copy = write_config(Path(config), list(overrides))
    forbid_installing(Path(generation))
    command = ["bash", str(checkout / "primus-cli"), "direct"]
    for name in filter(os.environ.__contains__, kept.split(",")):
        command += ["--env", f"{name}={os.environ[name]}".replace("\n", " ")]
    code = subprocess.call([*command, "--", "train", "pretrain", "--config", str(copy)], cwd=WORK)
    if code:
        show_hidden_tracebacks()
    return 128 - code if code < 0 else code


if __name__ == "__main__":
    sys.exit(main(*sys.argv[1:]))
