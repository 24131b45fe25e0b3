"""`score` against MLCommons' own code, on every result of a public round.

RJI_TEST_MLPERF_LOGGING names a checkout of mlcommons/logging, and RJI_TEST_MLPERF_RESULTS one or more of
mlcommons/training_results_vX.Y (3.1 or later), separated by colons and with their names kept. MLCommons'
code runs in the cpu release's Python, which has its needs. A round takes some minutes.
"""

import json
import os
import subprocess
from pathlib import Path

import pytest

from rocm_jax_install.base.errors import BadInput
from rocm_jax_install.mlperf import scoring
from rocm_jax_install.mlperf.benchmarks import BENCHMARKS

CHECKER = os.environ.get("RJI_TEST_MLPERF_LOGGING")
ROUNDS = [Path(each) for each in os.environ.get("RJI_TEST_MLPERF_RESULTS", "").split(":") if each]

pytestmark = [pytest.mark.slow, pytest.mark.skipif(not CHECKER, reason="RJI_TEST_MLPERF_LOGGING is not set")]


def has_a_run_twice(folder):
    try:
        scoring.score(folder, None)
    except BadInput as problem:
        return "are the same run" in problem.summary
    return False


def test_the_numbers_of_runs_are_the_checkers(monkeypatch):
    monkeypatch.syspath_prepend(CHECKER)
    from mlperf_logging.benchmark_meta import get_allowed_benchmarks, get_result_file_counts

    rounds = ("3.0", "3.1", "4.0", "4.1", "5.0", "5.1", "6.0", "6.1")
    names = {name for each in rounds for name in get_allowed_benchmarks("training", each)}
    expected = {name: get_result_file_counts("training")[name] for name in names}
    assert {name: rules.runs for name, rules in BENCHMARKS.items()} == expected


@pytest.mark.timeout(3600)
@pytest.mark.parametrize("results", ROUNDS, ids=lambda path: path.name)
def test_every_score_and_factor_is_the_checkers(cpu_prefix, results):
    ruleset = f"{results.name[-3:]}.0"
    references = Path(CHECKER, "mlperf_logging", "rcp_checker", f"training_{ruleset}")
    folders = sorted({path.parent for path in results.glob("*/results/*/*/result_*.txt")})
    assert folders
    official = [cpu_prefix / "venv/bin/python", "-B", Path(__file__).with_name("official.py")]
    lines = subprocess.check_output([*official, CHECKER, ruleset, *folders], text=True).splitlines()
    theirs, ours = {}, {}
    for folder, answer in zip(folders, map(json.loads, lines), strict=True):
        if not answer["seeds differ"] and has_a_run_twice(folder):
            continue
        theirs[f"{folder} minutes"] = answer["minutes"]
        ours[f"{folder} minutes"] = scoring.score(folder, None).minutes
        if answer["rcp"]:
            theirs[f"{folder} factor"] = answer["rcp"]["factor"] if answer["rcp"]["passed"] else None
            ours[f"{folder} factor"] = scoring.score(folder, references).scaling_factor
    assert ours == pytest.approx(theirs, rel=1e-9)
