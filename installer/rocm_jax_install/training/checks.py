"""Mistakes that MaxText's validation lets through, and that would otherwise cost a place in the queue."""

import itertools
import math
import os
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

from rocm_jax_install.base import console, files
from rocm_jax_install.base.errors import BadInput, Failure, UnfitHost
from rocm_jax_install.base.text import format_size, plural
from rocm_jax_install.cluster import variables
from rocm_jax_install.cluster.session import Job, Node, Session, grouped
from rocm_jax_install.cluster.variables import Settings
from rocm_jax_install.host import site_rocm
from rocm_jax_install.manifests.record import Installed
from rocm_jax_install.runs.checkpoints import saved_steps
from rocm_jax_install.training import paths, sizes
from rocm_jax_install.training.copies import Tokenizer
from rocm_jax_install.training.recipe import Recipe
from rocm_jax_install.training.validation import Resolved

_BATCH_AXES = ("diloco", "data", "stage", "fsdp", "fsdp_transpose", "expert")
# Along these, each device has all the weights.
_REPLICATING_AXES = ("diloco", "data")
# The most that any Instinct GPU has (MI355X), for when the nodes are not known yet.
_LARGEST_GPU = 288 * 10**9
_PROBE_SECONDS = 120


def missing_files(recipe: Recipe, is_local: bool, resumes: bool) -> list[str]:
    """Refuses, except that other nodes may have a folder that this machine lacks: that gives a warning."""
    keys, warnings = paths.data_options(recipe.options), []
    for key in keys if resumes else (*paths.STARTING_WEIGHTS, *keys):
        value = recipe.options.get(key)
        # What has been found already is a Path.
        if not value or not isinstance(value, str) or "://" in value:
            continue
        patterns = [each.partition(",")[0] for each in value.split(";")] if ";" in value else [value]
        for path in itertools.filterfalse(paths.find, map(os.path.expanduser, patterns)):
            if is_local or Path(path).parent.exists():
                raise BadInput(f"{key}: there is no {os.path.abspath(path)}")
            warnings.append(f"{key}: there is no {path} here, so the nodes must have their own")
    return warnings


def refuse_broken_rocm(record: Installed) -> None:
    if (change := site_rocm.change_since(record)) and change.breaks_it:
        raise UnfitHost(
            change.message, hint=f"Make a generation for the one there now: {site_rocm.repair(record)}"
        )


def refuse_small_vocabulary(values: Mapping[str, Any], tokenizer: Tokenizer) -> None:
    if isinstance(size := values.get("vocab_size"), int) and size < tokenizer.size:
        raise BadInput(
            f"The tokenizer {tokenizer.name} has {tokenizer.size:,} ids, and vocab_size is only {size:,}",
            hint=f"Use the model's own tokenizer, or set vocab_size={tokenizer.size} or more.",
        )
    if values.get("tokenizer_type", tokenizer.type) != tokenizer.type:
        raise BadInput(
            f"tokenizer_type is {values['tokenizer_type']}, but {tokenizer.name} is {tokenizer.type}",
            hint="Leave tokenizer_type out.",
        )


def refuse_uneven_batch(resolved: Resolved) -> None:
    if not resolved.mesh:
        return
    values, devices = resolved.values, math.prod(resolved.mesh.values())
    each, loaded = values["per_device_batch_size"], values["global_batch_size_to_load"]
    # Every device loads real data. Synthetic data goes straight to the axes that split the batch.
    is_synthetic = values["dataset_type"] == "synthetic"
    parts = math.prod(resolved.mesh.get(axis, 1) for axis in _BATCH_AXES) if is_synthetic else devices
    if each * devices < 1 or not math.isclose(each * devices, round(each * devices)) or loaded % parts:
        raise BadInput(
            f"The batch does not divide: per_device_batch_size={each:g} makes {each * devices:g} sequences "
            f"for {plural(devices, 'device')}",
            hint=f"Set per_device_batch_size={max(1, math.ceil(each))}.",
        )


def capacity_warnings(
    resolved: Resolved, recipe: Recipe, node: Node, is_local: bool, adapters: int | None
) -> list[str]:
    """`adapters` is the number of LoRA's parameters."""
    values, warnings = resolved.values, []
    weights, moments = sizes.state_bytes(values)
    saved = weights + moments
    if adapters:
        # Each is float32, and has two moments.
        saved = moments = 12 * adapters
    on_device = weights if values.get("optimizer_memory_host_offload") else weights + moments
    shards = math.prod(size for axis, size in resolved.mesh.items() if axis not in _REPLICATING_AXES)
    known = [gpu.memory_bytes for gpu in node.facts.gpus or [] if gpu.memory_bytes]
    if recipe.on_gpus and resolved.mesh and not values.get("shard_optimizer_over_data"):
        if on_device / shards > (memory := min(known, default=_LARGEST_GPU)):
            warnings.append(
                f"The weights and the optimiser alone need about {format_size(on_device / shards)} "
                f"on each GPU, and {'these have' if known else 'none has more than'} {format_size(memory)}. "
                "Shard them over more nodes, with dcn_fsdp_parallelism=-1 dcn_data_parallelism=1."
            )
    elif (
        is_local
        and not recipe.on_gpus
        and on_device > (memory := os.sysconf("SC_PHYS_PAGES") * os.sysconf("SC_PAGE_SIZE"))
    ):
        warnings.append(
            f"The weights and the optimiser alone need about {format_size(on_device)}, and this machine has "
            f"{format_size(memory)}. --tiny shrinks the model."
        )
    if folder := recipe.checkpoints:
        # The oldest goes only once the newest is whole.
        count = values["steps"] // max(1, values["checkpoint_period"]) + 2
        count = min(count, (values.get("max_num_checkpoints_to_keep") or count) + 1)
        if (count - len(saved_steps(folder))) * saved > (free := files.free_bytes(folder)):
            warnings.append(
                f"{count} checkpoints of about {format_size(saved)} each will not fit in the "
                f"{format_size(free)} that are free for {folder}. "
                "Lower max_num_checkpoints_to_keep, or change --output."
            )
    return warnings


def refuse_unequal_gpus(nodes: Sequence[Node], settings: Sequence[Settings]) -> None:
    counts = {
        node.name: len(variables.gpus_of(node, each)) for node, each in zip(nodes, settings, strict=True)
    }
    if len(set(counts.values())) > 1:
        raise Failure(
            "Nothing was started: the nodes have different numbers of GPUs",
            details=grouped({name: f"{count} GPUs" for name, count in counts.items()}),
            hint="`doctor` with these nodes says why. --gpus-per-node N uses fewer on each.",
        )
    if not any(counts.values()):
        obstacle = nodes[0].facts.gpu_obstacle or "the visibility variables hide every GPU"
        console.warn(f"{nodes[0].name}: {obstacle}")


def prove_shared(session: Session, checkpoints: Path | None, copies: Sequence[Path]) -> None:
    """Every node must see our copies, and a mark that the first node makes beside the checkpoints."""

    def failing(nodes: Sequence[Node], script: str, path: Path) -> dict[str, str]:
        jobs = {node.rank: Job(["/bin/sh", "-c", script, str(path)]) for node in nodes}
        endings = session.run(jobs, together=False, timeout=_PROBE_SECONDS).endings.values()
        if lost := next((each for each in endings if each.is_lost), None):
            raise Failure(f"Nothing was started: {lost.node} {lost.how}")
        return {each.node.name: str(path) for each in endings if each.code}

    def refuse(problem: str, nodes: Mapping[str, str]) -> None:
        if nodes:
            hint = "Put --output on a file system that all the nodes mount, at the same path."
            raise BadInput(f"Nothing was started: {problem}", details=grouped(nodes), hint=hint)

    for path in copies:
        refuse("not every node can read the run's folder", failing(session.nodes, 'test -r "$0"', path))
    if checkpoints and len(session.nodes) > 1:
        mark, first = files.temporary_name(checkpoints), session.nodes[:1]
        try:
            refuse("the checkpoints' folder cannot be written", failing(first, 'mkdir -p "$0"', mark))
            strangers = dict.fromkeys(
                failing(session.nodes, 'test -w "$0"', mark), f"its {checkpoints.parent} is another"
            )
            refuse(f"not every node shares the checkpoints' folder with {first[0].name}", strangers)
        finally:
            failing(first, 'rmdir "$0"', mark)
