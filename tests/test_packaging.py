"""The launcher, and the program installed outside the checkout."""

import os
import re
import shutil
import subprocess
import sys
import zipfile
from importlib import metadata

import pytest
import tomli
from packaging.requirements import Requirement
from packaging.utils import canonicalize_name
from uv import find_uv_bin

import cli
from rocm_jax_install.host import interpreter

pytestmark = pytest.mark.slow
PACKAGED = {
    "installer/": "",
    "stages/": "rocm_jax_install/stages/",
    "manifests/": "rocm_jax_install/manifests/",
    "env/": "rocm_jax_install/env/",
}


def run(*command, **options):
    done = subprocess.run(
        list(map(str, command)),
        env=options.pop("env", cli.environment()),
        capture_output=True,
        text=True,
        **options,
    )
    assert done.returncode == 0, done.stderr
    return done


@pytest.fixture
def tracked():
    listing = run(
        "git", "ls-files", "--cached", "--others", "--exclude-standard", cwd=cli.ROOT
    ).stdout.splitlines()
    return [
        name
        for name in listing
        if not name.startswith(("tests/", "docs/")) and os.path.lexists(cli.ROOT / name)
    ]


@pytest.fixture
def checkout(tmp_path, tracked):
    for name in tracked:
        (tmp_path / "my checkout" / name).parent.mkdir(parents=True, exist_ok=True)
        shutil.copy(cli.ROOT / name, tmp_path / "my checkout" / name, follow_symlinks=False)
    return tmp_path / "my checkout"


@pytest.mark.parametrize("origin", ["wheel", "git URL"])
def test_the_installed_program_does_the_same_job(site, checkout, tracked, origin):
    uv, target = [find_uv_bin(), "--no-config"], site.folder / "site-packages"
    env = cli.environment({"UV_CACHE_DIR": site.folder / "uv"})
    if origin == "wheel":
        # As from a zip of the repository, which may lose the links.
        for link in filter(os.path.islink, (checkout / "installer/rocm_jax_install").iterdir()):
            link.unlink()
        run(*uv, "build", "--wheel", "--no-build-isolation", "--python", sys.executable, checkout, env=env)
        (source,) = checkout.glob("dist/*.whl")
        files = [name for name in tracked if not (cli.ROOT / name).is_symlink()]
        expected = {
            to + name[len(start) :]
            for name in files
            for start, to in PACKAGED.items()
            if name.startswith(start)
        }
        assert {
            name
            for name in zipfile.ZipFile(source).namelist()
            if ".dist-info/" not in name and name[-1] != "/"
        } == expected
    else:
        identity = ["-c", "user.name=test", "-c", "user.email=test@localhost"]
        for command in (["init", "-q"], ["add", "-A"], [*identity, "commit", "-qm", "copy"]):
            run("git", *command, cwd=checkout)
        source = f"git+{checkout.as_uri()}"
    run(
        *uv,
        "pip",
        "install",
        "--no-deps",
        "--no-build-isolation",
        "--python",
        sys.executable,
        "--target",
        target,
        source,
        env=env,
    )
    shutil.rmtree(checkout)
    arguments = [*site.arguments(["jax"], None, None), "--prefix", site.prefix]
    run(
        target / "bin/rocm-jax-install",
        *arguments,
        env=cli.environment({**site.env, "PYTHONPATH": target}),
        cwd="/",
    )
    site.assert_works()
    assert site.record["verification"]["checks"]


def test_the_launcher_sets_up_again_only_when_the_lock_changes(checkout, tmp_path):
    # Its one dependency for --version, to keep this quick. The real cpu install uses the whole lock.
    entries = (checkout / "requirements.lock").read_text().replace("\\\n", " ").splitlines()
    lock = next(entry for entry in entries if entry.startswith("click=="))
    (checkout / "requirements.lock").write_text(f"{lock}\n")
    (tmp_path / "link").symlink_to(checkout / "rocm-jax-install")
    (tmp_path / "click.py").write_text("raise SystemExit('a module from the working directory')")
    env = cli.environment({"PYTHONPATH": tmp_path, "PIP_TARGET": tmp_path / "elsewhere"})

    def sets_up():
        done = run("./link", "--version", cwd=tmp_path, env=env)
        assert done.stdout.startswith("rocm-jax-install, version")
        return "Setting up" in done.stderr

    assert [sets_up(), sets_up()] == [True, False]
    (checkout / "requirements.lock").write_text(f"# changed\n{lock}\n")
    assert sets_up()


def test_the_locks_meet_the_declared_dependencies_and_name_no_url():
    from rocm_jax_install.python.requirements import hashes_by_release

    declared = tomli.loads((cli.ROOT / "pyproject.toml").read_text())["project"]["dependencies"]
    for name in ("requirements.lock", "tests/requirements.lock", "tests/lowest.lock"):
        text = (cli.ROOT / name).read_text()
        locked = hashes_by_release(text)
        assert "://" not in text
        for requirement in map(Requirement, declared):
            assert locked[canonicalize_name(requirement.name)][0] in requirement.specifier


def test_every_library_that_is_imported_is_declared():
    declared = tomli.loads((cli.ROOT / "pyproject.toml").read_text())["project"]["dependencies"]
    owners, imported = metadata.packages_distributions(), set()
    for folder in PACKAGED:
        # The probe and the scripts for nodes run in the installed environment.
        for path in (cli.ROOT / folder).rglob("*.py"):
            if not {"probe", "on_node"} & set(path.parts):
                imported.update(
                    re.findall(r"^ *(?:from (\w+)[\w.]* import|import (\w+)[\w.]*$)", path.read_text(), re.M)
                )
    modules = {"".join(pair) for pair in imported} - sys.stdlib_module_names - {"rocm_jax_install"}
    needed = {canonicalize_name(owners[module][0]) for module in modules}
    assert "urllib3" in needed and not needed - {Requirement(each).name for each in declared}


def test_the_lowest_declared_versions_do_the_job(site, tmp_path):
    """On the oldest Python too, where there is one. Each library is used: to fetch, build, and draw."""
    oldest = interpreter.find("3.10", [], cli.environment(), os.environ).path or sys.executable
    uv, env = [find_uv_bin(), "--no-config"], cli.environment({"UV_CACHE_DIR": tmp_path / "uv"})
    run(*uv, "venv", "--python", oldest, tmp_path / "lowest", env=env)
    run(*uv, "pip", "sync", "--python", tmp_path / "lowest", cli.ROOT / "tests/lowest.lock", env=env)
    program, env = [tmp_path / "lowest/bin/python", *cli.PROGRAM[1:]], cli.environment(site.env)
    run(*program, *site.arguments(["maxtext", "te"], None, None), "--prefix", site.prefix, env=env)
    for arguments in (["bench", "--model=llama2-7b", "--no-smoke"], ["audit"], ["bundle", "--output=b.tar"]):
        run(*program, *arguments, "--prefix", site.prefix, env=env, cwd=tmp_path)
    assert list(tmp_path.glob("bench-*/*.png"))
