"""A site's own stages. The manifests and the plug-in are those of docs/site-stages.md, as printed there."""

import os
import re
import shutil
import subprocess
import sys
import sysconfig
import textwrap
from pathlib import Path

import pytest
from uv import find_uv_bin

import cli
from sites import python312
from standins import git
from standins.archives import make_tarball

pytestmark = pytest.mark.slow
_DOC = (cli.ROOT / "docs/site-stages.md").read_text()
KERNELS_TABLE, FABRIC_TABLE, PLUGIN_MODULE, PLUGIN_PROJECT, HELLO_TABLE, PLAIN_STAGE, CONF_TABLE = re.findall(
    r"```(?:toml|python)\n(.*?)```", _DOC, re.S
)
KERNELS_TABLE = KERNELS_TABLE.replace('extends = "v26.7"', "")
FABRIC_URL = re.search(r'url = "(.*?)"', FABRIC_TABLE)[1]


def extension(body, head="", **options):
    return {
        "setup.py": "from setuptools import Extension, setup\n"
        f"setup(name='mykernels', version='1.2', ext_modules=[Extension('mykernels', ['k.c'], **{options})])",
        "k.c": f"""#include <Python.h>
            {head}
            static struct PyModuleDef module = {{PyModuleDef_HEAD_INIT, "mykernels"}};
            PyMODINIT_FUNC PyInit_mykernels(void) {{
                PyObject *made = PyModule_Create(&module);
                PyModule_AddIntConstant(made, "answer", {body});
                return made;
            }}""",
    }


def fabric(answer):
    """A hand-written `configure`, which like autoconf's builds outside its source and takes DESTDIR."""
    makefile = textwrap.dedent(
        """
        all:
        \tgcc -shared -fPIC -o libfabric.so $(SOURCE)/fabric.c
        \tgcc -o fi_info $(SOURCE)/info.c -L. -lfabric
        install:
        \tinstall -D -t $(DESTDIR)$(PREFIX)/lib libfabric.so
        \tinstall -D -t $(DESTDIR)$(PREFIX)/bin fi_info
        \tinstall -D -t $(DESTDIR)$(PREFIX)/include $(SOURCE)/fabric.h
        """
    )
    configure = """#!/bin/sh
        case "$*" in *--enable-tcp*) ;; *) echo 'no provider is enabled' >&2; exit 1;; esac
        { echo "SOURCE=${0%/*}"; echo "PREFIX=${1#--prefix=}"; cat "${0%/*}/Makefile.in"; } > Makefile"""
    sources = {
        "fabric.h": "int fabric(void);",
        "fabric.c": f"int fabric(void) {{ return {answer}; }}",
        "info.c": '#include "fabric.h"\nint main(void) { return fabric() < 0; }',
    }
    return make_tarball({"configure": configure, "Makefile.in": makefile, **sources}, "libfabric-2.1.0/")


class Lab:
    """A site with repositories of its own, behind a mirror."""

    def __init__(self, site):
        self.site = site
        site.mirrors += ["--mirror", f"https://git.example.org/ml/={site.folder}/git/"]

    def push(self, name, branch, files):
        repository = self.site.folder / f"git/{name}.git"
        if not repository.exists():
            git.create(repository, branch)
        return git.commit(repository, branch, files)

    def manifest(self, *tables):
        path = self.site.folder / "site.toml"
        path.write_text("\n".join([f'extends = "{self.site.cpu_manifest()}"', *tables]))
        return path

    def install(self, *words, tables=(), **options):
        manifest = ["--release", self.manifest(*tables)] if tables else []
        return self.site.run(*words, *manifest, *self.site.mirrors, **options)

    def plan(self):
        actions = self.install("mykernels", "--no-verify", "--dry-run", "--json").json["actions"]
        return {each["stage"]: each for each in actions}

    def answer(self):
        return int(self.site.python("import mykernels; print(mykernels.answer)"))


@pytest.fixture
def lab(site):
    return Lab(site)


def test_the_first_example_joins_a_rocm_release_and_is_rebuilt_for_another_rocm(lab, site):
    commit = lab.push("mykernels", "v1.2", extension(42))
    site.install("all", "tf_cpu_fix", release=site.manifest("v26.7", KERNELS_TABLE))
    assert lab.answer() == 42
    assert "mykernels" in site.record["imports"]
    component = site.record["components"]["mykernels"]
    assert (component["version"], component["commit"], component["route"]) == ("1.2", commit, "source")
    assert "Nothing to do" in site.install("all").stderr
    assert "mykernels" in site.run("--list").stdout

    planned = site.install("all", "--dry-run", "--json", release=site.manifest("v26.8", KERNELS_TABLE)).json
    (action,) = (each for each in planned["actions"] if each["stage"] == "mykernels")
    assert action["action"] == "build" and "rocm" in action["reason"]


def test_a_wheel_links_a_library_and_both_are_cached_bundled_audited_and_rolled_back(lab, site, server):
    server.overlay(FABRIC_URL, fabric(7))
    lab.push("mykernels", "v1.2", extension("fabric()", "#include <fabric.h>", libraries=["fabric"]))
    kernels, cache = KERNELS_TABLE.replace('["jax"]', '["libfabric"]'), site.folder / "shared"
    lab.install("mykernels", "--cache", cache, tables=[kernels, FABRIC_TABLE])
    assert lab.answer() == 7 and site.shell('fi_info && echo "$FI_PROVIDER"') == "tcp"

    second = Lab(site.beside("second"))
    said = second.install("mykernels", "--cache", cache, "--offline", tables=[kernels, FABRIC_TABLE]).stderr
    assert second.answer() == 7 and not re.search(r"\bbuilding\b", said)

    site.run("bundle", "-o", site.folder / "stack.tar")
    node = Lab(site.beside("node"))
    node.site.run("all", "--bundle", site.folder / "stack.tar")
    # Without env.sh, only the rewritten RUNPATHs lead to the library.
    shutil.rmtree(site.scratch)
    subprocess.run([node.site.prefix / "current/libfabric/bin/fi_info"], env={}, check=True)
    subprocess.run([node.site.prefix / "venv/bin/python", "-c", "import mykernels"], env={}, check=True)
    assert node.answer() == 7

    assert "libfabric" in node.site.run("audit").stdout
    (library := node.site.generation / "libfabric/lib/libfabric.so").unlink()
    library.write_bytes(b"another library")
    assert "libfabric.so" in node.site.run("audit", "--deep", expect=1).stdout

    server.overlay(newer := FABRIC_URL.replace(".tar", "-2.tar"), fabric(8))
    lab.manifest(kernels, FABRIC_TABLE.replace(FABRIC_URL, newer))
    planned = lab.plan()
    assert planned["libfabric"]["action"] == planned["mykernels"]["action"] == "build"
    assert "libfabric" in planned["mykernels"]["reason"]
    lab.install("mykernels")
    assert lab.answer() == 8
    site.run("rollback")
    assert lab.answer() == 7


def test_a_variable_changes_without_a_rebuild_and_a_failed_check_keeps_the_old_environment(lab, site, server):
    server.overlay(FABRIC_URL, fabric(7))
    lab.install("libfabric", tables=[FABRIC_TABLE])
    program = (site.generation / "libfabric/bin/fi_info").stat()
    lab.install("libfabric", tables=[FABRIC_TABLE.replace('PROVIDER = "tcp"', 'PROVIDER = "{libfabric}/x"')])
    assert site.shell('echo "$FI_PROVIDER"') == f"{site.generation}/libfabric/x"
    assert (site.generation / "libfabric/bin/fi_info").stat().st_ino == program.st_ino

    working = site.generation
    server.overlay(broken := FABRIC_URL.replace(".tar", "-2.tar"), fabric(-1))
    failed = lab.install("libfabric", tables=[FABRIC_TABLE.replace(FABRIC_URL, broken)], expect=None)
    assert failed.returncode and "fi_info" in failed.stdout + failed.stderr and site.generation == working
    assert "site.toml: site.libfabric: correct its source" in failed.stderr

    misspelt = FABRIC_TABLE.replace('{ command = ["fi_info"', '{ imports = ["fabrik"], command = ["fi-info"')
    said = lab.install("libfabric", tables=[misspelt], expect=1).stderr
    assert "no module `fabrik`. Correct `check.imports`" in said and "bin/ has: fi_info" in said
    assert "likely cause" not in said and "pip install" not in said

    failed = lab.install("libfabric", tables=[FABRIC_TABLE.replace(', "--enable-tcp"', "")], expect=1)
    assert "no provider is enabled" in failed.stderr and site.generation == working
    assert "`needs` under [site.libfabric]" in failed.stderr


def test_a_source_without_configure_is_refused_before_any_build_if_autoreconf_is_missing(lab, site, server):
    server.overlay(FABRIC_URL, make_tarball({"configure.ac": "AC_INIT"}))
    (programs := site.folder / "programs").mkdir()
    for program in Path("/usr/bin").iterdir():
        if program.name != "autoreconf":
            (programs / program.name).symlink_to(program)
    env = {"PATH": f"{python312().parent}:{programs}"}
    said = lab.install("libfabric", tables=[FABRIC_TABLE], env=env, expect=1).stderr
    assert "while fetching" in said and "no autoreconf" in said


def test_a_branch_stays_until_update_and_a_missing_requirement_is_named(lab, site):
    lab.push("mykernels", "v1.2", extension(1))
    table = KERNELS_TABLE.replace('needs = ["jax"]', "")
    lab.install("mykernels", tables=[table])
    files = extension(2)
    files["setup.py"] = files["setup.py"].replace("version=", "install_requires=['loguru'], version=")
    lab.push("mykernels", "v1.2", files)
    assert "Nothing to do" in lab.install("mykernels").stderr
    said = lab.install("mykernels", "--update", expect=1).stderr
    assert "requires loguru" in said and "[site.mykernels.packages]" in said and lab.answer() == 1
    lab.install("mykernels", "--update", tables=[table, 'packages = { loguru = "*" }'])
    assert lab.answer() == 2 and "loguru" in site.versions()


def test_cmake_builds_a_subdirectory_with_its_arguments(lab, site):
    project = """cmake_minimum_required(VERSION 3.20)
        project(greet C)
        add_library(words SHARED words.c)
        target_compile_definitions(words PRIVATE WORD="${WORD}$ENV{MARK}")
        add_executable(greet greet.c)
        target_link_libraries(greet words)
        install(TARGETS greet words)"""
    files = {
        "tools/CMakeLists.txt": project,
        "tools/words.c": "const char *word(void) { return WORD; }",
        "tools/greet.c": "int puts(const char *); const char *word(void); int main(void) { puts(word()); }",
    }
    lab.push("greet", "main", files)
    table = """[site.greet]
        build = "cmake"
        source = { repository = "https://git.example.org/ml/greet.git", ref = "main" }
        arguments = ["-DWORD=hello"]
        build_variables = { MARK = 2 }
        """
    # The stand-in index has no real CMake.
    site.mirrors = site.mirrors[-2:]
    site.env = {name: value for name, value in site.env.items() if value is not None}
    assert "`subdirectory` under [site.greet]" in lab.install("greet", tables=[table], expect=1).stderr
    lab.install("greet", tables=[table, 'subdirectory = "tools"'])
    assert site.shell("greet") == "hello2"


def table(name, needs="[]", build="cmake"):
    source = '{ url = "https://example.org/a.tar" }'
    return f'[site.{name}]\nbuild = "{build}"\nsource = {source}\nneeds = {needs}\n'


@pytest.mark.parametrize(
    "tables, key, cause",
    [
        (table("a", '["b"]') + table("b", '["a"]'), "site.a.needs", "cycle: a -> b -> a"),
        (table("a", '["jaks"]'), "site.a.needs", "no stage `jaks`. Choose from"),
        (table("a", '["rocm"]'), "site.a.needs", "no stage `rocm`"),
        (table("rccl"), "site.rccl", "another name"),
        (table("train"), "site.train", "another name"),
        (table("a", build="meson"), "site.a", "wheel, cmake, autotools"),
        (table("a") + 'variables.A = "{b}"', "site.a.variables", "no placeholder {b}"),
        (table("a") + 'variables.PATH = "{a}/sbin"', "site.a.variables.PATH", "environment.paths"),
        (KERNELS_TABLE.replace("https://git.example.org/", ""), "site.mykernels.source", "absolute path"),
        (table("a") + "argument = []", "site.a.argument", "arguments"),
        (table("a") + 'subdirectory = "../.."', "site.a.subdirectory", "inside"),
    ],
)
def test_a_mistake_is_refused_with_its_file_and_key(lab, site, server, tables, key, cause):
    said = lab.install("all", tables=[tables], expect=2).stderr
    assert "site.toml" in said and key in said and cause in said
    assert not server.requests and not site.prefix.exists()


def test_a_package_supplies_a_builder(lab, site, server):
    plugin, venv = site.folder / "site-builders", site.folder / "tool"
    plugin.mkdir()
    (plugin / "site_builders.py").write_text(PLUGIN_MODULE + PLAIN_STAGE)
    (plugin / "pyproject.toml").write_text(PLUGIN_PROJECT)
    uv = [find_uv_bin(), "--no-config", "--no-cache", "--quiet"]
    subprocess.run([*uv, "venv", "--python", sys.executable, venv], check=True)
    index = ["--default-index", server.index_url]
    subprocess.run([*uv, "pip", "install", "--python", venv, *index, plugin], env={}, check=True)
    (next(venv.glob("lib/*/site-packages")) / "ours.pth").write_text(sysconfig.get_path("purelib"))

    makefile = "install-tools:\n\tmkdir $(PREFIX)/bin && gcc -o $(PREFIX)/bin/hello hello.c\n"
    source = 'int puts(const char *); int main(void) { puts("hello"); }'
    lab.push("hello", "main", {"Makefile": makefile, "hello.c": source})
    words = ["hello", "conf", "--release", lab.manifest(HELLO_TABLE, CONF_TABLE), *site.mirrors]
    assert "package that supplies it" in site.run(*words, expect=2).stderr
    command = [venv / "bin/python", *cli.PROGRAM[1:], *words, "--prefix", site.prefix]
    done = subprocess.run(command, env=cli.environment(site.env), capture_output=True, text=True)
    assert done.returncode == 0, done.stderr
    assert site.shell('hello; cat "$SITE_CONF"') == "hello\nqueue = gpu"

    # Whoever audits need not have the package.
    routes = {each["name"]: each["route"] for each in site.run("audit", "--json").json["components"]}
    assert routes["hello"] == routes["conf"] == "built"
    (site.generation / "conf/site.conf").unlink()
    assert "site.conf" in site.run("audit", expect=1).stdout
    lab.manifest(HELLO_TABLE, CONF_TABLE, "txet = 1")
    done = subprocess.run(command, env=cli.environment(site.env), capture_output=True, text=True)
    assert "site.conf.txet: unknown key. Did you mean `text`?" in done.stderr

    mypy = [sys.executable, "-m", "mypy", "--strict", "--cache-dir", site.folder / "mypy", "site_builders.py"]
    env = os.environ | {"MYPYPATH": str(cli.ROOT / "installer")}
    checked = subprocess.run(mypy, cwd=plugin, env=env, capture_output=True, text=True)
    assert "site_builders.py:" not in checked.stdout and "1 source file" in checked.stdout, checked.stdout
