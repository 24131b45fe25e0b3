"""Describes what programs rely on. `freeze.py` saves a release's answers, and the tests compare ours."""

import itertools
import json
from dataclasses import replace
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
    from rocm_jax_install.cli import cli as group
    from rocm_jax_install.manifests.stage_names import STAGE_WORDS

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


def store_keys():
    """The name of each build in the store and in caches, for each release, GPU and route."""
    from rocm_jax_install.base import files
    from rocm_jax_install.building.target import Target
    from rocm_jax_install.host.interpreter import Interpreter
    from rocm_jax_install.manifests import loader
    from rocm_jax_install.manifests.record import Choices
    from rocm_jax_install.manifests.stage_names import built_in_stages
    from rocm_jax_install.state.prefix import Prefix

    python = Interpreter(Path("/python"), "3.12.3", "x86_64", "2.39", "3.4.33", True)
    releases = [f"v26.{number}" for number in range(5, 11)]
    classes, found = built_in_stages(), {}
    for name, arch, from_source in itertools.product(releases, ("gfx942", "gfx942,gfx950"), (False, True)):
        manifest = loader.load(name)
        stages = [stage for stage in classes if manifest.release.offers(stage)]
        sources = [getattr(manifest.release, part).source for part in ("te", "tensorflow")]
        commits = {f"{each.repository} {each.ref}": "f" * 40 for each in sources}
        choices = Choices(release=name, python="/python", te_from_source=from_source)
        target = Target(Prefix(Path("/stack")), manifest, python, arch.split(","), stages, choices, commits)
        route = classes["te"](target).choose_route(None, reconsider=False)
        target = replace(target, routes={"te": route})
        for stage in ["te"] if from_source else stages:
            if inputs := classes[stage](target).inputs():
                found[f"{name} {arch} {stage}{'_source' * from_source}"] = f"{stage}-{files.key_of(inputs)}"
    return found
