"""Saves runs and marks as a release makes them: python tests/compat/freeze_runs.py CHECKOUT PREFIX FILE

CHECKOUT holds the release, and PREFIX a real install of the cpu release, which is left as it is. Run this
with the tests' Python, once for each format, and never over old samples.
"""

import json
import re
import shutil
import signal
import subprocess
import sys
import tempfile
from pathlib import Path

CHECKOUT, REAL_PREFIX, OUTPUT = (Path(each).resolve() for each in sys.argv[1:])
sys.path[:1] = [str(CHECKOUT / "installer"), str(Path(__file__).parent.parent)]

import cli  # noqa: E402
from compat.run_samples import FINISHED, STOPPED, TEXT, sandbox_for_training  # noqa: E402
from compat.samples import HOME, PREFIX  # noqa: E402
from sites import Running, python312, wait_for  # noqa: E402


def borrow_generation(sandbox):
    """A prefix of its own for the marks, with the real one's packages."""
    generation = sandbox.outside(PREFIX / "generations/1")
    generation.mkdir(parents=True)
    for name in ("venv", "env.sh", "installed.json"):
        (generation / name).symlink_to((REAL_PREFIX / name).resolve())
    sandbox.outside(PREFIX / "current").symlink_to("generations/1")


def train(sandbox):
    sandbox.outside(HOME / "text.jsonl").write_text(
        "".join(json.dumps({"text": each}) + "\n" for each in TEXT)
    )
    at = ["--prefix", PREFIX, "--output"]
    sandbox.run("train", *FINISHED, *at, "finished")
    command = [*sandbox.wrapper, *cli.PROGRAM, "train", *STOPPED, *at, "stopped"]
    running = Running(list(map(str, command)), cli.environment(sandbox.env), sandbox.folder / "log")
    wait_for(lambda: "step    2 " in running.output or running.poll() is not None, "the first steps", 600)
    # A job's mark goes with the job.
    shutil.copytree(sandbox.outside(PREFIX / "in-use"), sandbox.folder / "in-use")
    running.send_signal(signal.SIGINT)
    assert running.wait(300) == 130, running.output


def pack(sandbox):
    places = {REAL_PREFIX: PREFIX, python312().parent.parent: HOME / "python", CHECKOUT: HOME / "installer"}
    for run in ("finished", "stopped"):
        shutil.rmtree(sandbox.folder / run / "cache")
        for path in filter(Path.is_file, (sandbox.folder / run).iterdir()):
            text = re.sub(r"https://[^/]+(?=/packages/)", "https://index.example", path.read_text())
            for real, shown in places.items():
                text = text.replace(str(real), str(shown))
            path.write_text(text)
    # It is MaxText's own file, so the tests take it from the installed MaxText.
    (sandbox.folder / "stopped/tokenizer/tokenizer.sentencepiece").unlink()
    names = ["finished", "stopped", "in-use", "text.jsonl"]
    command = ["tar", "--create", "--xz", "--numeric-owner", "--file", OUTPUT, *names]
    subprocess.run(command, cwd=sandbox.folder, check=True)


def main():
    cli.PROGRAM[-1] = str(CHECKOUT / "installer")
    with tempfile.TemporaryDirectory() as name:
        sandbox = sandbox_for_training(Path(name))
        borrow_generation(sandbox)
        train(sandbox)
        pack(sandbox)


if __name__ == "__main__":
    main()
