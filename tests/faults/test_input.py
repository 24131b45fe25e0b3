"""Faults in what users type, and in the shells that they type it in."""

import subprocess
import venv

import pytest

import cli
from faults.trial import Trial, fingerprint
from standins import TARBALL

pytestmark = pytest.mark.slow
SHELLS = ("bash", "zsh", "dash")


def test_17_no_token_is_recorded_or_shown(trial, site, server):
    secrets = ["hf_abcdefghijklmnopqrstuvwx", "mirror-pass-123", "index-pass-456", "query-token-789"]
    host = server.url.removeprefix("http://")
    site.mirrors = ["--mirror", f"https://=http://user:{secrets[1]}@{host}/"]
    site.env |= {
        "HF_TOKEN": secrets[0],
        "PIP_INDEX_URL": server.index_url.replace("://", f"://user:{secrets[2]}@"),
        "THEROCK_TARBALL": f"{TARBALL.format(family='multiarch')}?token={secrets[3]}",
    }
    messages = site.install("venv").stderr
    trial.write(site.prefix / "notes.txt")
    for path in ("maxtext.git", "therock"):
        outage = server.fault(path, "status", status=404)
        messages += site.install(expect=1).stderr
        outage.clear()
    messages += site.install().stderr
    messages += site.run("bundle", "-o", site.prefix / "stack.tar").stderr
    trial.assert_whole()
    assert any("Authorization" in each.headers and "therock" in each.path for each in server.requests)
    written = [
        path for path in site.folder.rglob("*") if path.is_file() and "standin-control" not in str(path)
    ]
    for secret in secrets:
        assert secret not in messages
        assert [path for path in written if secret.encode() in path.read_bytes()] == []
    assert all("HF_TOKEN" not in build.environment for build in site.control.builds())


def test_18_a_misspelt_stage_is_refused_with_a_suggestion(trial, site, server):
    trial.begin()
    requests = len(server.requests)
    assert "Did you mean `rccl`?" in trial.fail("rocm", "rcl", expect=2)
    assert "Did you mean `maxtext`?" in trial.fail("maxtxt", expect=2)
    assert len(server.requests) == requests
    trial.finish("rocm")


def test_19_spaces_are_refused_for_rocm_and_accents_work(trial, site):
    site.prefix = site.folder / "my stack"
    assert "' '" in site.install(expect=2).stderr and not site.prefix.exists()
    site.prefix = site.folder / "pilé"
    site.install()
    trial.assert_whole()
    assert site.rccl_origin() == "rebuilt gfx942"


def test_19_spaces_and_accents_work_for_cpu(site):
    site.prefix = site.folder / "my pilé (new) & [more] #1 100%"
    site.install("jax", "--no-verify", release=site.cpu_manifest())
    assert site.python("import jax; print(jax.__file__)").startswith(f"{site.prefix}/generations/1/")
    assert str(site.prefix) in site.pip("--version")


@pytest.mark.parametrize("name", ["$(touch PWNED)", "`touch PWNED`", "it's", 'a"b', "a:b", "a\nb"])
def test_20_a_prefix_that_shells_would_misread_is_refused(site, name):
    site.prefix = site.folder / name
    for release in ("cpu", "v26.5"):
        assert "contains" in site.run("all", "--release", release, expect=2, cwd=site.folder).stderr
    assert not site.prefix.exists() and not (site.folder / "PWNED").exists()


def variables(shell, script, env):
    done = subprocess.run(
        [shell, "-c", f"{script}\n/usr/bin/env -0"], env=env, capture_output=True, text=True
    )
    assert done.returncode == 0, done.stderr
    return dict(line.split("=", 1) for line in done.stdout.split("\0") if line and not line.startswith("_="))


def test_21_sourcing_twice_or_under_set_eu_is_as_once(trial, site):
    trial.begin("rocm")
    source, env = f". {site.prefix}/env.sh", {"PATH": "/usr/bin:/bin", "LD_LIBRARY_PATH": "/mine"}
    for shell in SHELLS:
        once = variables(shell, source, env)
        assert variables(shell, f"set -eu; {source}; {source}", env) == once
        inherited = variables(shell, source, once)
        assert {**inherited, "SHLVL": ""} == {**once, "SHLVL": ""}
    trial.assert_as_clean("rocm")


def test_22_no_search_path_gets_an_empty_entry(trial, site):
    trial.begin("rocm")
    for shell in SHELLS:
        for value in ("", ":", ":/mine::"):
            found = variables(shell, f". {site.prefix}/env.sh", {"LD_LIBRARY_PATH": value, "CPATH": value})
            for name in ("LD_LIBRARY_PATH", "CPATH", "PATH", "LIBRARY_PATH"):
                assert "" not in found[name].split(":")
            assert found["LD_LIBRARY_PATH"].endswith(":/mine") == ("/mine" in value)
    trial.assert_as_clean("rocm")


def test_26_targets_are_understood_as_people_write_them(trial, site):
    trial.begin()
    for text, targets in [
        ("GFX942, gfx950", ["gfx942", "gfx950"]),
        ("mi300x", ["gfx942"]),
        ("gfx942:sramecc+:xnack-", ["gfx942"]),
    ]:
        assert site.install("rocm", "--dry-run", "--json", arch=text).json["arch"] == targets
    from_variable = site.install("rocm", "--dry-run", "--json", env={"PYTORCH_ROCM_ARCH": "gfx950;gfx950"})
    assert from_variable.json["arch"] == ["gfx950"]
    for text in ("gfx90a", "gfx942,gfx94"):
        assert "is not a target" in trial.fail("rocm", arch=text, expect=2)
    site.install("rocm", arch="MI300X")
    trial.assert_as_clean("rocm")


def test_28_another_prefixs_shell_is_not_taken_for_the_users_choices(trial, site, once):
    trial.begin("rocm", "maxtext", arch="gfx950")
    before = fingerprint(site)
    activated = variables("bash", f". {site.prefix}/env.sh", cli.environment(site.env))
    assert "No prefix was named" in cli.run("all", env=activated, expect=2).stderr
    assert cli.run("status", "--json", env=activated).json["prefix"] == str(site.prefix)

    other = site.beside("other")
    other.env = activated
    assert "No AMD GPU" in other.run("all", "--release", other.manifest(), expect=3).stderr
    assert "warning: VENV_DIR" not in Trial(other, once).finish("jax", "maxtext")
    assert other.record["choices"]["variables"] == {}
    both = variables("bash", f". {other.prefix}/env.sh", activated)
    assert not [name for name, value in both.items() if f"{site.prefix}/" in value]
    trial.assert_unharmed()
    assert fingerprint(site) == before


def test_43_a_cluttered_shell_gives_the_same_result(trial, site):
    trial.begin()
    clutter = site.folder / "clutter"
    venv.create(clutter / "venv")
    for folder in ("conda/bin", "rocm/bin", "rocm/lib", "rocm/.info", "modules", "config/uv"):
        (clutter / folder).mkdir(parents=True)
    (clutter / "rocm/.info/version").write_text("6.0.0")
    (clutter / "rocm/lib/libamdhip64.so.7").write_text("not ours")
    for tool in ("conda/bin/g++", "conda/bin/git", "rocm/bin/hipcc", "rocm/bin/make", "venv/bin/cmake"):
        (clutter / tool).write_text("#!/bin/sh\nexit 1\n")
        (clutter / tool).chmod(0o755)
    (clutter / "modules/jax.py").write_text("raise SystemExit('the wrong jax')")
    for folder in (site.folder, clutter / "config/uv"):
        (folder / "uv.toml").write_text('resolution = "lowest"\nno-index = true\n')
    env = {
        "PATH": f"{clutter}/venv/bin:{clutter}/conda/bin:{clutter}/rocm/bin:{site.env['PATH']}",
        "VIRTUAL_ENV": clutter / "venv",
        "CONDA_PREFIX": clutter / "conda",
        "PYTHONPATH": clutter / "modules",
        "XDG_CONFIG_HOME": clutter / "config",
        "ROCM_PATH": clutter / "rocm",
        "LD_LIBRARY_PATH": clutter / "rocm/lib",
        "CC": "false",
        "CXX": "g++",
        "CFLAGS": "--nonsense",
        "GIT_DIR": "/nonexistent",
        "XLA_FLAGS": "--nonsense",
        "PIP_NO_INDEX": "1",
        "PIP_TARGET": clutter / "target",
        "UV_RESOLUTION": "lowest",
        "UV_NO_BUILD": "1",
    }
    trial.finish("all", env=env, cwd=site.folder)
    assert not (clutter / "target").exists()
