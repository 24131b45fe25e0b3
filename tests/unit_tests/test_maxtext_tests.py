"""`test`, in the real cpu environment. MaxText's wheel has no tests, so a small checkout stands in."""

import csv
import os
import shutil

import pytest

from cli import run

pytestmark = pytest.mark.xdist_group("cpu")

# Like MaxText's: in decoupled mode it marks every test that needs no outside service.
CONFTEST = """
import os
def pytest_collection_modifyitems(items):
    for item in items:
        if os.environ["DECOUPLE_GCLOUD"] == "TRUE" and not item.get_closest_marker("external_training"):
            item.add_marker("decoupled")
"""
TESTS = """
import os, sys, pytest
def test_environment():
    import jax.numpy, maxtext
    assert jax.numpy.ones(3).sum() == 3 and os.environ["JAX_PLATFORMS"] == "cpu"
    assert os.environ["MAXTEXT_REPO_ROOT"] == os.getcwd() and maxtext.__file__.startswith(os.getcwd())
    assert os.path.isdir(os.environ["MAXTEXT_ASSETS_ROOT"])
@pytest.mark.slow
def test_slow(): pass
@pytest.mark.slow
@pytest.mark.external_training
def test_bucket(): assert os.environ["DECOUPLE_GCLOUD"] == "TRUE", "no bucket here"
"""


@pytest.fixture
def checkout(tmp_path):
    root = tmp_path / "my maxtext"
    for folder in ("tests", "src/maxtext/assets"):
        (root / folder).mkdir(parents=True)
    (root / "src/maxtext/__init__.py").touch()
    (root / "pytest.ini").write_text("[pytest]\nmarkers =\n decoupled\n slow\n external_training\n")
    (root / "tests/conftest.py").write_text(CONFTEST)
    (root / "tests/model_test.py").write_text(TESTS)
    return root


@pytest.fixture
def prefix(cpu_prefix, tmp_path):
    """The shared generation under a prefix of our own, whose cache may change."""
    path = tmp_path / "prefix"
    path.mkdir()
    (path / "generations").symlink_to(cpu_prefix / "generations")
    (path / "current").symlink_to(os.readlink(cpu_prefix / "current"))
    shutil.copy(cpu_prefix / "state.json", path)
    return path


def test_both_modes_write_the_guides_artefacts_and_leave_the_venv_alone(prefix, checkout, tmp_path):
    site_packages = next(prefix.glob("current/venv/lib/*/site-packages"))
    before = sorted(os.listdir(site_packages))
    test = ("test", "--prefix", prefix, "--checkout", checkout, "--out", tmp_path)

    result = run(*test, "--json")
    assert (result.json["passed"], result.json["failed"]) == (2, 0)
    rows = csv.DictReader((tmp_path / "decoupled-tests-report.csv").read_text().splitlines())
    assert {row["name"]: row["status"] for row in rows} == {
        "test_environment": "passed",
        "test_slow": "passed",
    }
    assert "test_slow" in (tmp_path / "decoupled-tests-report.html").read_text()
    assert "test_environment PASSED" in (tmp_path / "maxtext_decoupled_UT.log").read_text()

    # The plugins are kept, and the user's marker does not let a cloud test in.
    result = run(*test, "--offline", "-m", "slow", "tests/model_test.py")
    assert "1 passed, 2 deselected" in result.stdout and "warning" not in result.stderr

    result = run(*test, "--cloud", "-k", "bucket or slow", expect=1)
    assert "1 of 2 MaxText tests failed" in result.stderr
    assert "no bucket here" in (tmp_path / "maxtext_UT.log").read_text()
    assert (tmp_path / "tests-report.csv").exists() and (tmp_path / "tests-report.html").exists()
    assert sorted(os.listdir(site_packages)) == before


def test_without_the_network_the_tests_still_run(prefix, checkout, tmp_path):
    test = ("test", "--prefix", prefix, "--checkout", checkout, "--offline")
    result = run(*test, "-k", "slow", cwd=tmp_path)
    assert "no HTML or CSV report" in result.stderr and "1 passed" in result.stdout
    assert list(tmp_path.glob("tests-*/decoupled-tests-report.xml"))
    assert "No test was selected" in run(*test, "-k", "nothing", cwd=tmp_path, expect=1).stderr


def test_the_cpu_release_needs_a_checkout(prefix, tmp_path):
    assert "pass --checkout DIR" in run("test", "--prefix", prefix, expect=2).stderr
    assert "has no tests folder" in run("test", "--prefix", prefix, "--checkout", tmp_path, expect=2).stderr
