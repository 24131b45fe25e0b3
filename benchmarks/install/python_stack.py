"""The real cpu stack, from PyPI: cold, again, after one pin changes, and from a shared cache."""

import collections
import os
import shutil
import statistics
import subprocess
from importlib.metadata import Distribution
from pathlib import Path

from measure import report, spread, timed
from packaging.requirements import Requirement

import cli
from sites import python312

FIRST_RELEASE = "cc36177"


def write_floors(prefix, path):
    """MaxText's wheel has the same floors as its tpu-requirements.txt."""
    requirements = map(
        Requirement, Distribution.at(next(prefix.glob("venv/lib/*/*/maxtext-*.dist-info"))).requires
    )
    # Not every index has libtpu, and we install none.
    wanted = (
        each for each in requirements if each.marker.evaluate({"extra": "tpu"}) and each.name != "libtpu"
    )
    path.write_text("\n".join(f"{each.name}{each.specifier}" for each in wanted))


def ours(prefix, *arguments, checkout=cli.ROOT):
    command = [checkout / "rocm-jax-install", "all", "--prefix", prefix, "--python", python312(), *arguments]
    return timed(command, env=cli.environment())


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
    times["cold"].append(ours(folder / "unverified", "--cpu", "--no-verify"))
    shutil.rmtree(folder / "unverified")
    times["verified"].append(ours(first, "--cpu", *cache))
    again = [cli.ROOT / "rocm-jax-install", "all", "--prefix", first]
    times["again"].append(statistics.median(timed(again, env=cli.environment()) for _ in range(5)))
    (folder / "own.toml").write_text(
        'extends = "cpu"\nname = "cpu"\npackages.tabulate = "0.9.0"\n'
        'python.overrides.tabulate = "to have a pin change"'
    )
    times["pin"].append(ours(first, "--release", folder / "own.toml", "--no-verify"))
    times["second"].append(ours(folder / "second", "--cpu", "--no-verify", *cache))
    compare_start_up(folder / "second", folder, times)
    linking = ["--cpu", "--no-verify", *cache, "--link-packages"]
    ours(folder / "first linked", *linking)
    times["linked"].append(ours(folder / "second linked", *linking))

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
    report("The Python stack, cold", guide, ("ours", times["cold"]), "2x or more")
    print(f"    with verification: {spread(times['verified'], ' s')}")
    report(
        "Nothing to do", ("the guide again", times["guide again"]), ("ours", times["again"]), "100x or more"
    )
    report("One pin changed", guide, ("ours", times["pin"]), "10x or more")
    report("A second prefix from the cache", guide, ("ours", times["second"]), "6x or more")
    report("The same with --link-packages", guide, ("ours", times["linked"]))
    report("Starting on a read-only prefix", ("no bytecode", times["bare start"]), ("ours", times["start"]))


def against_first_release(world, folder, payloads, rounds):
    """Verified installs by this checkout and by the first release, each with a cache of its own."""
    older, times = folder / "older", collections.defaultdict(list)
    older.mkdir()
    archive = subprocess.check_output(["git", "archive", FIRST_RELEASE], cwd=cli.ROOT)
    subprocess.run(["tar", "--extract"], input=archive, cwd=older, check=True)
    for checkout in (older, cli.ROOT):
        timed([checkout / "rocm-jax-install", "--version"])
    for _ in range(rounds):
        for checkout in (older, cli.ROOT):
            work = folder / "round"
            for name in ("cold", "second"):
                seconds = ours(work / name, "--cpu", "--cache", work / "cache", checkout=checkout)
                times[checkout, name].append(seconds)
            shutil.rmtree(work)
    for name, work, target in (("cold", "Cold", "1.7x"), ("second", "A second prefix", "2.5x")):
        theirs = (FIRST_RELEASE, times[older, name])
        report(f"{work}, verified", theirs, ("ours", times[cli.ROOT, name]), f"{target} or more")
