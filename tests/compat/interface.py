"""Describes what programs rely on. `freeze.py` saves a release's answers, and the tests compare ours."""

import importlib
import inspect
import itertools
import json
import pkgutil
from pathlib import Path

import click

import cli
from compat.samples import BENCH, BUNDLE, PREFIX, PYTHON

AT = ("--prefix", PREFIX)
# In this order, on freshly unpacked samples.
CALLS = {
    "status": ("status", *AT),
    "list": ("all", "--list", *AT),
    "plan": ("all", "--dry-run", *AT),
    "nothing to do": ("all", "--offline", *AT),
    "verify": ("verify", *AT),
    "audit": ("audit", "--against", "1", *AT),
    "doctor": ("doctor", *AT),
    "models": ("train", "--list", *AT),
    "train": ("train", "llama2-7b", "--direct", "steps=3", "--output", "/mnt/run", *AT),
    "failed train": ("train", "llama2-7b", "--direct", "steps=0", "--output", "/mnt/failed", *AT),
    "bench plan": ("bench", "--model", "llama2-7b", "--dry-run", *AT),
    "bench": ("bench", "--model=llama2-7b", "--direct", "--out=/mnt/second", "--against", BENCH, *AT),
    "report": ("report", cli.DATA / "explain/maxtext-healthy.log.gz"),
    "explain": ("explain", cli.DATA / "explain/maxtext-nan.log.gz"),
    "score": ("score", cli.DATA / "acceptance/mlperf/amd-mi325x"),
    "releases": ("releases",),
    "bundle": ("bundle", "--output", "/mnt/again.tar", *AT),
    "from a bundle": ("all", "--bundle", BUNDLE, "--prefix", "/mnt/other", "--python", PYTHON),
    "rollback": ("rollback", *AT),
    "clean": ("clean", "--dry-run", *AT),
    "unknown stage": ("rocn", *AT),
    "no prefix": ("status",),
    "no GPU": ("all", "--prefix", "/mnt/new"),
    "offline and empty": ("jax", "--cpu", "--offline", "--prefix", "/mnt/new"),
}
# Their keys are names of the host's, or of findings that depend on the host.
_HOST_DEPENDENT = ("doctor",)


def _keys(data, path=""):
    if isinstance(data, dict):
        for key, value in data.items():
            yield f"{path}.{key}"
            yield from _keys(value, f"{path}.{key}")
    elif isinstance(data, list):
        for value in data:
            yield from _keys(value, f"{path}[]")


def answers(sandbox):
    """Each call's exit code, and the keys of its JSON."""
    found = {}
    for name, arguments in CALLS.items():
        done = sandbox.run(*arguments, "--json", expect=None)
        data = json.loads(done.stdout or "null")
        if name in _HOST_DEPENDENT:
            found[name] = {"exit": None, "keys": sorted(f".{key}" for key in data)}
        else:
            found[name] = {"exit": done.returncode, "keys": sorted(set(_keys(data)))}
    return found


def commands():
    """Each word that may come first, with its flags and what they take."""
    from rocm_jax_install.stage_names import STAGE_WORDS

    from rocm_jax_install.cli import cli as group

    context, found = click.Context(group), {}
    for word in sorted({*group.list_commands(context), *STAGE_WORDS}):
        command = group.resolve_command(context, [word])[1]
        options = [each for each in command.params if isinstance(each, click.Option)]
        found[word] = sorted(
            flag + ("" if option.is_flag else f" {value}" + "..." * option.multiple)
            for option in options
            for flag in (*option.opts, *option.secondary_opts)
            for value in getattr(option.type, "choices", ["VALUE"])
        )
    return found


def _parameters(thing):
    if hasattr(thing, "model_fields"):
        return list(thing.model_fields)
    try:
        return [name for name in inspect.signature(thing).parameters if not name.startswith("_")]
    except ValueError:
        return []


def accepts(thing, parameters):
    """Whether a call by these names, or in this order, still binds."""
    if not parameters or _parameters(thing) == parameters:
        return True
    if hasattr(thing, "model_fields"):
        required = {name for name, field in thing.model_fields.items() if field.is_required()}
        return required <= set(parameters) <= thing.model_fields.keys()
    signature = inspect.signature(thing).parameters
    added = [each for each in list(signature.values())[len(parameters) :] if each.name not in parameters]
    optional = all(each.default is not each.empty or each.kind is each.VAR_KEYWORD for each in added)
    ordered = [name for name, each in signature.items() if each.kind is each.POSITIONAL_OR_KEYWORD]
    same_order = all(old == new for old, new in zip(parameters, ordered, strict=False) if old in ordered)
    return set(parameters) <= signature.keys() and optional and same_order


def functions_and_classes():
    """Each module's own public functions and classes, with their parameters."""
    import rocm_jax_install

    found = {}
    for each in pkgutil.walk_packages(rocm_jax_install.__path__, "rocm_jax_install."):
        # These are scripts for another Python.
        if not any(
            part in each.name
            for part in ("._", ".probe", ".describe_python", ".import_each", ".compile_imports")
        ):
            found[each.name] = {
                name: _parameters(thing)
                for name, thing in vars(importlib.import_module(each.name)).items()
                if not name.startswith("_") and callable(thing) and thing.__module__ == each.name
            }
    return {module: names for module, names in found.items() if names}


def store_keys():
    """The name of each build in the store and in caches, for each release, GPU and route."""
    from rocm_jax_install.prefix import Prefix
    from rocm_jax_install.target import Target

    from rocm_jax_install import files
    from rocm_jax_install.host.interpreter import Interpreter
    from rocm_jax_install.manifests import loader
    from rocm_jax_install.manifests.record import Choices
    from rocm_jax_install.stages import STAGES, te

    python = Interpreter(Path("/python"), "3.12.3", "x86_64", "2.39", "3.4.33", True)
    releases = [f"v26.{number}" for number in range(5, 11)]
    found = {}
    for name, arch, from_source in itertools.product(releases, ("gfx942", "gfx942,gfx950"), (False, True)):
        manifest = loader.load(name)
        stages = [stage for stage in STAGES if manifest.release.offers(stage)]
        sources = [getattr(manifest.release, part).source for part in ("te", "tensorflow")]
        commits = {f"{each.repository} {each.ref}": "f" * 40 for each in sources}
        choices = Choices(release=name, python="/python", te_from_source=from_source)
        target = Target(Prefix(Path("/stack")), manifest, python, arch.split(","), stages, choices, commits)
        target = te.choose_route(target, None, reconsider=False)
        for stage in ["te"] if from_source else stages:
            if inputs := STAGES[stage](target).inputs():
                found[f"{name} {arch} {stage}{'_source' * from_source}"] = f"{stage}-{files.key_of(inputs)}"
    return found
