"""A prefix that plans a training as AMD's v26.5 does, on the real plugin of the release `system`."""

import json
import subprocess

PRIMUS_V26_5 = "ca7ddda3"
PRIMUS_PARTS = ("primus", "examples/maxtext", "runner")


def make_prefix(folder, system_prefix, primus_repository):
    """With a repository, it has the real Primus. It claims TransformerEngine, which is never imported."""
    generation = folder / "generations/1"
    generation.mkdir(parents=True)
    (folder / "current").symlink_to("generations/1")
    for name in ("venv", "rocm", "env.sh"):
        (generation / name).symlink_to((system_prefix / name).resolve())
    record = json.loads((system_prefix / "installed.json").read_text())
    record["arch"] = ["gfx942", "gfx950"]
    record["stages"]["te"] = record["stages"]["jax"]
    record["stages"].pop("primus", None)
    if primus_repository:
        record["stages"]["primus"] = record["stages"]["jax"]
        (generation / "Primus").mkdir()
        archive = ["git", "-C", primus_repository, "archive", PRIMUS_V26_5, *PRIMUS_PARTS]
        subprocess.run(
            ["tar", "-xC", generation / "Primus"], input=subprocess.check_output(archive), check=True
        )
    (generation / "installed.json").write_text(json.dumps(record))
    return folder
