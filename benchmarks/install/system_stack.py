"""The release `system` on real ROCm, beside the `cpu` release and beside pip. All run in the same root."""

import collections
import json
import os
import shutil
import statistics
import subprocess

from measure import report, timed

import cli
from real_rocm.machine import Machine, make_installer

LAST_RELEASE = "693b937"
ON_ROCM = ["--rocm", "/usr", "--arch", "mi300x,mi250x"]
# With the versions given and no resolving, which is the quickest that pip can be.
WITH_PIP = 'python3.12 -m venv "$0" && "$0/bin/pip" install --no-deps --no-cache-dir --quiet "$@"'


def one_round(machine, older, times):
    env, prefix = cli.environment(machine.env), machine.home / "stack"

    def ours(*arguments, checkout=cli.ROOT):
        program = [machine.installer / "bin/python", *cli.PROGRAM[1:-1], checkout / "installer"]
        return timed([*machine.wrapper, *program, "all", "--prefix", prefix, *arguments], env=env)

    for name, checkout in ("older cpu", older), ("cpu", cli.ROOT):
        times[name].append(ours("--cpu", checkout=checkout))
        times[f"{name} again"].append(statistics.median(ours(checkout=checkout) for _ in range(7)))
        shutil.rmtree(prefix)
    times["verified"].append(ours(*ON_ROCM))
    shutil.rmtree(prefix)
    times["unverified"].append(ours(*ON_ROCM, "--no-verify"))
    packages = json.loads((prefix / "installed.json").read_text())["packages"]
    shutil.rmtree(prefix)
    pins = [f"{each['name']}=={each['version']}" for each in packages]
    for_pip = env | {"PIP_CERT": os.environ.get("SSL_CERT_FILE", "")}
    times["pip"].append(timed([*machine.wrapper, "sh", "-c", WITH_PIP, prefix, *pins], env=for_pip))
    shutil.rmtree(prefix)


def compare(world, folder, payloads, rounds):
    if not os.environ.get("RJI_TEST_ROCM_ROOT"):
        print("system: left out, as RJI_TEST_ROCM_ROOT names no root from tests/real_rocm/make_root.sh")
        return
    older, times = folder / "older", collections.defaultdict(list)
    older.mkdir()
    archive = subprocess.check_output(["git", "archive", LAST_RELEASE], cwd=cli.ROOT)
    subprocess.run(["tar", "--extract"], input=archive, cwd=older, check=True)
    make_installer(folder / "installer")
    machine = Machine(folder / "machine", folder, folder / "installer")
    for _ in range(rounds):
        one_round(machine, older, times)
        print(f"    round: { {name: round(each[-1], 2) for name, each in times.items()} }", flush=True)
    report("system, cold and checked", ("system", times["verified"]), ("cpu", times["cpu"]), "1.5x or less")
    report("system, unverified", ("pip", times["pip"]), ("ours", times["unverified"]), "2x or more")
    for name in ("cpu", "cpu again"):
        report(name, ("ours", times[name]), (LAST_RELEASE, times[f"older {name}"]), "1x or less")
