"""What users change between runs: pins, checkouts, packages, and the prefix itself."""

import json
import shutil
import subprocess

from sites import python312

GIT = ["git", "-c", "user.name=test", "-c", "user.email=test@localhost"]


def test_12_exactly_what_depends_on_a_change_is_rebuilt(trial, site, server):
    trial.begin("all")
    commit = server.add_commit("ROCm/rocm-systems", "v26.5", {"NEWS": "moved\n"})
    for extra, arch, rebuilt in [
        ('jax.packages.scipy = "1.17.1"', None, []),
        (f'rccl.source.ref = "{commit}"', None, ["rccl"]),
        ("", "gfx950", ["rccl", "te"]),
    ]:
        before = len(site.control.names())
        site.install(release=site.manifest(extra=extra), arch=arch)
        assert sorted(site.control.names()[before:]) == rebuilt
        assert site.versions()["scipy"] == ("1.17.1" if "scipy" in extra else "1.16.0")
    assert site.rccl_origin() == "rebuilt gfx950"
    before = len(site.control.names())
    trial.finish("all")
    assert site.control.names()[before:] == []


def test_13_a_checkout_is_kept_and_reported_when_the_pin_moves(trial, site, server):
    trial.begin("maxtext")
    checkout = (site.prefix / "workspace/maxtext").resolve()
    trial.write(checkout / "committed.txt")
    subprocess.run([*GIT, "add", "committed.txt"], cwd=checkout, check=True)
    subprocess.run([*GIT, "commit", "-qm", "mine"], cwd=checkout, check=True)
    trial.write(
        checkout / "src/dependencies/requirements/generated_requirements/tpu-requirements.txt", "mine>=1"
    )
    site.install("maxtext", "--force")
    assert (site.prefix / "workspace/maxtext").resolve() == checkout
    commit = server.add_commit("ROCm/maxtext", "v26.5", {"NEWS": "moved\n"})
    assert (
        f"Your changes are kept in {checkout}"
        in site.install("maxtext", env={"MAXTEXT_BRANCH": commit}).stderr
    )
    assert (site.prefix / "workspace/maxtext/NEWS").exists()
    site.run("clean", "--unused-days=0", "--downloads")
    assert subprocess.check_output(["git", "log", "-1", "--format=%s"], cwd=checkout) == b"mine\n"
    trial.finish("maxtext", env={"MAXTEXT_BRANCH": ""})


def test_14_maxtext_after_jax_keeps_the_pins(trial, site):
    trial.begin("jax")
    site.install("maxtext")
    site.install("maxtext", "--force")
    assert site.python("import flax, scipy; print(flax.__version__, scipy.__version__)") == "0.12.2 1.16.0"
    trial.assert_as_clean("jax", "maxtext")


def test_15_a_second_run_changes_nothing_and_asks_no_server(trial, site, server):
    trial.begin("all")

    def snapshot():
        return {path: (path.lstat().st_mtime_ns, path.lstat().st_ino) for path in site.prefix.rglob("*")}

    before, requests = snapshot(), len(server.requests)
    assert "Nothing to do" in site.install().stderr
    assert "Nothing to do" in site.run("all", "--offline").stderr
    assert snapshot() == before and len(server.requests) == requests
    trial.assert_as_clean("all")


def test_16_rocm_after_rccl_keeps_the_rebuilt_rccl(trial, site):
    trial.begin("jax", "rccl")
    site.install("rocm")
    assert site.rccl_origin() == "rebuilt gfx942"
    first = (site.prefix / "rocm").resolve()
    site.install("rocm", "--force")
    assert (site.prefix / "rocm").resolve() != first and first.exists()
    assert site.rccl_origin() == "rebuilt gfx942" and site.control.names() == ["rccl"]
    trial.assert_as_clean("jax", "rccl")


def test_23_a_moved_prefix_or_a_removed_python_is_mended_from_the_store(trial, site):
    python = site.folder / "python/bin/python3.12"
    python.parent.mkdir(parents=True)
    shutil.copy(python312(), python)
    for name in ("lib", "include"):
        (site.folder / "python" / name).symlink_to(python312().parent.parent / name)
    site.install("all", "--python", python)
    builds = site.control.names()

    site.prefix = site.prefix.rename(site.folder / "moved")
    trial.write(site.prefix / "notes.txt")
    assert "moved" in site.run("status").stdout
    assert site.plan()["tf_source"] == "keep"
    site.install("all", "--offline")
    trial.assert_as_clean("all")
    assert "before the prefix was moved" in site.run("rollback", 1, expect=2).stderr

    shutil.rmtree(site.folder / "python")
    trial.finish("all")
    assert site.control.names() == builds and site.record["choices"]["python"] == str(python312())


def test_29_the_users_own_maxtext_is_used_as_it_is(trial, site, world):
    trial.begin()
    own = site.folder / "my-maxtext"
    subprocess.run(
        ["git", "clone", "-qb", "release/v26.5", world.repository("ROCm/maxtext"), own], check=True
    )
    trial.write(own / "src/maxtext/mine.txt")
    site.install("maxtext", "jax", env={"MAXTEXT_DIR": own})
    assert site.python("import maxtext; print(maxtext.__path__[0])") == f"{own}/src/maxtext"
    assert site.shell('echo "$MAXTEXT_PATH"') == str(own)
    assert "Nothing to do" in site.install("maxtext").stderr
    assert not (site.prefix / "checkouts").exists()
    assert (
        "not a MaxText checkout" in site.install("maxtext", env={"MAXTEXT_DIR": site.home}, expect=2).stderr
    )
    trial.finish("jax", "maxtext", env={"MAXTEXT_DIR": ""})


def test_38_the_users_packages_are_carried_over_or_listed(trial, site, server):
    trial.begin("maxtext", "jax")
    server.add_package("plots", "1.0", requires=["scipy<1.17"])
    loose = site.folder / "loose-1.0-py3-none-any.whl"
    loose.write_bytes(server.view.content(server.name_of(server.add_package("loose", "1.0"))))
    project = site.folder / "project"
    project.mkdir()
    (project / "project.py").write_text("")
    backend = '[build-system]\nrequires = ["hatchling"]\nbuild-backend = "hatchling.build"\n'
    (project / "pyproject.toml").write_text(f'{backend}[project]\nname = "project"\nversion = "1"\n')
    site.pip("install", "plots", loose, "--editable", project)
    assert "Nothing to do" in site.install("jax").stderr

    conflicting = site.manifest(extra='jax.packages.scipy = "1.17.1"')
    messages = trial.fail("jax", release=conflicting)
    assert "plots 1.0" in messages and "--no-carry-over" in messages

    messages = site.install("primus", release="v26.5").stderr
    assert "loose 1.0, from file://" in messages
    assert site.python("import plots, project; print(project.__file__)") == str(project / "project.py")
    assert "plots" not in site.versions()
    site.install("jax", "--force", "--no-carry-over")
    trial.assert_as_clean("jax", "primus")


def test_39_stock_packages_laid_over_ours_are_repaired(trial, site):
    trial.begin("jax", "tf_source")
    site.pip("install", "--no-deps", "tensorflow==2.21.0", "jax==0.11.0")
    assert site.python("import tensorflow; print(tensorflow.ORIGIN)") == "stock"
    reasons = site.install("jax", "--dry-run").stdout
    assert "jax is 0.11.0, not 0.10.0" in reasons and "tensorflow 2.21.0 was added" in reasons
    assert "not carried over" in site.install("jax").stderr
    trial.assert_as_clean("jax", "tf_source")
    site.pip("install", "--no-deps", "--force-reinstall", "tensorflow-cpu==2.21.0")
    site.install("jax")
    trial.assert_as_clean("jax", "tf_source")


def test_40_force_gives_a_clean_copy_of_an_edited_file(trial, site):
    trial.begin("jax")
    edited = site.site_packages / "flax/__init__.py"
    assert edited.stat().st_nlink > 1
    with edited.open("a") as file:
        file.write("\nEDITED = True\n")
    site.install("jax", "--force", "--offline")
    trial.assert_as_clean("jax")
    assert "EDITED" in edited.read_text()


def test_45_a_foreign_prefix_is_never_overwritten(trial, site):
    (site.prefix / "venv").mkdir(parents=True)
    trial.write(site.prefix / "venv/pyvenv.cfg")
    for command in (site.arguments(["all"], None, None), ["clean"]):
        messages = site.run(*command, expect=2).stderr
        assert "setup.sh" in messages and "another --prefix" in messages
    assert [path.name for path in site.prefix.rglob("*")] == ["venv", "pyvenv.cfg"]

    site.prefix = site.folder / "projects"
    site.prefix.mkdir()
    trial.write(site.prefix / "thesis.txt")
    assert "holds other files" in trial.finish("venv")
    site.run("clean", "--downloads")
    trial.assert_whole()


def test_46_a_damaged_or_newer_state_file_is_named(trial, site):
    trial.begin("rocm")
    entry = next(site.prefix.glob("store/rocm-*/entry.json"))
    for path in (site.generation / "installed.json", site.prefix / "state.json", entry):
        good = path.read_text()
        for text, cause in [
            (good[:40], "is damaged"),
            (json.dumps({**json.loads(good), "format": 2}), "newer"),
        ]:
            path.write_text(text)
            messages = site.install("rocm", expect=2).stderr
            assert str(path) in messages and cause in messages and "hint: " in messages
            assert path.read_text() == text
        path.write_text(good)
    trial.assert_unharmed()
    trial.finish("rocm")
