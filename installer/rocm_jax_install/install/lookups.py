"""Looks up what needs the network: the interpreter, the commits of branches, stages' routes."""

import shutil
from dataclasses import replace

from rocm_jax_install.base import files, tasks
from rocm_jax_install.base.errors import Failure
from rocm_jax_install.building.services import Services
from rocm_jax_install.building.stage import RoutedStage, stages_of
from rocm_jax_install.building.target import NOT_LOOKED_UP, Target
from rocm_jax_install.fetching import archive
from rocm_jax_install.fetching.cache import Note
from rocm_jax_install.fetching.git import source_key
from rocm_jax_install.host import interpreter
from rocm_jax_install.host.interpreter import Interpreter
from rocm_jax_install.manifests.schema import Source

_PYTHON_BUILDS = "https://github.com/astral-sh/python-build-standalone/releases/download"


def settle(target: Target, tools: Services, *, update: bool) -> Target:
    if target.python.path is None:
        target = replace(target, python=_download_python(target.python.minor, tools))
    for stage in stages_of(target):
        if isinstance(stage, RoutedStage) and not target.routes[stage.name].confirmed:
            with tools.step(stage.name, "looking for the prebuilt one"):
                target = replace(
                    target, routes={**target.routes, stage.name: stage.confirm_route(tools.downloader)}
                )
    sources = [(stage.name, source) for stage in stages_of(target) for source in stage.description.sources]
    open_refs = [(name, source) for name, source in sources if target.commit(source) == NOT_LOOKED_UP]
    found = tasks.each(lambda each: _freeze(*each, tools, update=update), open_refs)
    return replace(target, commits={**target.commits, **dict(found)})


def _freeze(stage: str, source: Source, tools: Services, *, update: bool) -> tuple[str, str]:
    """Prefixes that share a cache freeze a branch at the same commit, and so share its build."""
    key = source_key(source)
    if not update and (note := tools.cache.note("ref", key)):
        commit = note.facts["commit"]
    else:
        with tools.step(stage, f"looking up {source.ref}") as step:
            commit = tools.git.commit_of(source, tools.uv.folder, step)
            step.note(f"{source.ref} is frozen at {commit} until --update")
        tools.cache.write_note("ref", key, Note(facts={"commit": commit}))
    tools.memory.add("commits", key, commit)
    return key, commit


def keep_python(minor: str, tools: Services) -> None:
    """Put the interpreter that uv downloaded into the cache, for other prefixes and for bundles."""
    home = interpreter.downloaded(tools.prefix.pythons, minor)[0].parent.parent
    if not tools.cache.find("python", minor):
        with tools.cache.keeping("python", minor, "python.tar", {"folder": home.name}) as path:
            archive.pack(home, path)


def _download_python(minor: str, tools: Services) -> Interpreter:
    pythons = tools.prefix.pythons
    pythons.mkdir(exist_ok=True)
    with tools.step("venv", f"getting Python {minor}") as step:
        if cached := tools.cache.find("python", minor):
            with files.staged(pythons / cached[1]["folder"].rpartition("/")[2]) as temporary:
                archive.unpack(files.read_blocks(cached[0]), temporary, str(cached[0]))
        else:
            tools.network.require_online(f"Python {minor}")
            env = {
                name: value
                for name, value in tools.environ.items()
                if name.startswith(("UV_PYTHON_INSTALL_MIRROR", "UV_PYTHON_DOWNLOADS_JSON"))
            }
            if tools.network.route(_PYTHON_BUILDS) != _PYTHON_BUILDS:
                env["UV_PYTHON_INSTALL_MIRROR"] = tools.network.route(_PYTHON_BUILDS)
            # uv locks the folder that it installs to.
            folder = pythons if files.has_flock(pythons) else tools.scratch / "python"
            try:
                tools.uv.run(
                    "python", "install", "--no-bin", "--install-dir", folder, minor, step=step, env=env
                )
            except Failure as failure:
                failure.hint = (
                    f"Name a Python {minor} with --python, or load one from a module, conda or pyenv."
                )
                raise
            if folder != pythons:
                home = interpreter.downloaded(folder, minor)[0].parent.parent.resolve()
                with files.staged(pythons / home.name) as temporary:
                    shutil.copytree(home, temporary, symlinks=True, dirs_exist_ok=True)
                shutil.rmtree(folder)
        found = (interpreter.describe(path, tools.env) for path in interpreter.downloaded(pythons, minor))
        if (python := next(filter(None, found), None)) is None:
            raise Failure(f"The Python {minor} in {pythons} does not start on this host")
        if tools.cache.shares:
            keep_python(minor, tools)
    return python
