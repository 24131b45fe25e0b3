"""The real cpu stack, from PyPI: cold, again, after one pin changes, and from a shared cache."""

import collections
import os
import shutil
import statistics
import time
from importlib.metadata import Distribution
from pathlib import Path

from measure import report, spread, timed
from packaging.requirements import Requirement

import cli
from sites import python312


def write_floors(prefix, path):
    """MaxText's wheel has the same floors as its tpu-requirements.txt."""
    requirements = map(
        Requirement, Distribution.at(next(prefix.glob("venv/lib/*/*/maxtext-*.dist-info"))).requires
    )
    path.write_text(
        "\n".join(
            f"{each.name}{each.specifier}" for each in requirements if each.marker.evaluate({"extra": "tpu"})
        )
    )


def ours(prefix, *arguments):
    """(the whole command's seconds less its imports of the stack, those imports' seconds)."""
    os.sync()
    started = time.monotonic()
    seconds = cli.run("all", "--prefix", prefix, "--python", python312(), "--json", *arguments).json[
        "seconds"
    ]
    apart = seconds.get("verify", 0) + seconds.get("bytecode", 0)
    return time.monotonic() - started - apart, apart


def start_up(prefix, folder):
    """Seconds to import MaxText's trainer where no bytecode can be written."""
    script = '. "$0" && python -B -c "import maxtext.trainers.pre_train.train"'
    return timed(["sh", "-c", script, prefix / "env.sh"], env=cli.environment({"HOME": folder}), cwd=folder)


def compare_start_up(prefix, folder, times):
    times["start"].append(start_up(prefix, folder))
    for bytecode in list(prefix.glob("venv/lib/**/__pycache__")):
        shutil.rmtree(bytecode)
    times["bare start"].append(start_up(prefix, folder))


def one_round(folder, times):
    first, cache = folder / "first", ["--cache", folder / "cache"]
    cold, verification = ours(first, "--cpu", *cache)
    times["cold"].append(cold)
    times["verification"].append(verification)
    again = [cli.ROOT / "rocm-jax-install", "all", "--prefix", first]
    times["again"].append(statistics.median(timed(again, env=cli.environment()) for _ in range(5)))
    (folder / "own.toml").write_text(
        'extends = "cpu"\nname = "cpu"\npackages.tabulate = "0.9.0"\n'
        'python.overrides.tabulate = "to have a pin change"'
    )
    times["pin"].append(ours(first, "--release", folder / "own.toml", "--no-verify")[0])
    times["second"].append(ours(folder / "second", "--cpu", "--no-verify", *cache)[0])
    compare_start_up(folder / "second", folder, times)
    linking = ["--cpu", "--no-verify", *cache, "--link-packages"]
    ours(folder / "first linked", *linking)
    times["linked"].append(ours(folder / "second linked", *linking)[0])

    write_floors(first, folder / "floors.txt")
    guide = [
        "sh",
        Path(__file__).with_name("guide_python.sh"),
        python312(),
        folder / "venv",
        folder / "floors.txt",
    ]
    certificates = {"PIP_CERT": os.environ.get("SSL_CERT_FILE"), "PIP_CONFIG_FILE": os.devnull}
    env = cli.environment({"PIP_CACHE_DIR": folder / "pip", "UV_CACHE_DIR": folder / "uv", **certificates})
    times["guide"].append(timed(guide, env=env))
    times["guide again"].append(timed(guide, env=env))


def compare(world, folder, payloads, rounds):
    times = collections.defaultdict(list)
    timed([cli.ROOT / "rocm-jax-install", "--version"])
    for _ in range(rounds):
        (folder / "round").mkdir()
        one_round(folder / "round", times)
        print(f"    round: { {name: round(each[-1], 2) for name, each in times.items()} }", flush=True)
        shutil.rmtree(folder / "round")
    guide = ("the guide", times["guide"])
    report("The Python stack, cold", guide, ("ours", times["cold"]), "3x or more")
    print(f"    verification, apart: {spread(times['verification'], ' s')}")
    report(
        "Nothing to do", ("the guide again", times["guide again"]), ("ours", times["again"]), "100x or more"
    )
    report("One pin changed", guide, ("ours", times["pin"]), "10x or more")
    report("A second prefix from the cache", guide, ("ours", times["second"]), "10x or more")
    report("The same with --link-packages", guide, ("ours", times["linked"]), "10x or more")
    report("Starting on a read-only prefix", ("no bytecode", times["bare start"]), ("ours", times["start"]))
