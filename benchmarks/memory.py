"""Usage: benchmarks/run memory SYSTEM_PREFIX PRIMUS_REPOSITORY [GPU/CONFIG[,NODES][,KEY=VALUE...]...]

The predicted memory of each MaxText config that Primus v26.5 ships, on its own GPU, as a Markdown table.
It needs real ROCm and a prefix of the release `system`, but no GPU. One process compiles them all.
"""

import os
import resource
import sys
import tempfile
import time
from dataclasses import replace
from pathlib import Path

from real_rocm import like_amds
from rocm_jax_install.base.errors import Problem
from rocm_jax_install.cluster import preview, variables
from rocm_jax_install.cluster.hosts import Nodes
from rocm_jax_install.state.prefix import Generation
from rocm_jax_install.training import fitting, models, ranks, recipe, step_memory, validation

# The configs are written for ROCm's fork of MaxText, and the release `system` has Google's.
ONLY_IN_THE_FORK = ["moe_dispatch_no_expert_sharding"]
# The two models whose weights and optimiser are meant for several nodes.
NODES = {"llama3.1_405B": 8, "grok1": 8}


def predict(generation, gpu, name, nodes, overrides):
    environ, record = dict(os.environ), generation.record()
    # Debian's hipBLASLt has no kernels for fp8, which compiling does not need.
    record = record.model_copy(update={"choices": record.choices.model_copy(update={"rocm": None})})
    request = Nodes(gpus_per_node=8)
    (node,) = preview.placeholder_nodes(request, environ, generation)
    (settings,) = variables.for_nodes(request, [node], environ, "rocm", {"NNODES": str(nodes)})
    training = recipe.Training(generation.path / "run", name, overrides, expected_gpu=gpu)
    chosen = replace(recipe.build(generation, record, training, node, settings), dropped=ONLY_IN_THE_FORK)
    ranks.add_variables(settings, generation, record, training, chosen)
    resolved = validation.resolve(generation, chosen, settings, environ)
    device = fitting.find_gpus(record, chosen, node, settings).device
    batch = resolved.values[recipe.BATCH]
    step = step_memory.Step(generation, generation, chosen, resolved, settings, device, environ)
    return batch, step.compile(batch), device.gib * float(step_memory.memory_fraction(generation, settings))


def row(generation, case):
    config, *words = case.split(",")
    gpu, name = config.split("/")
    nodes = next((int(word) for word in words if word.isdecimal()), NODES.get(name, 1))
    overrides = dict(word.split("=") for word in words if "=" in word)
    started = time.monotonic()
    try:
        batch, step, limit = predict(generation, gpu, name, nodes, overrides)
        excess = step.total_gib / limit - 1
        verdict = step.error or ("fits" if excess <= 0 else f"**{excess:.1%} too large**")
        figures = f"{batch:g} | {step.state_gib:.1f} | {step.total_gib:.1f} | {limit:.1f} | {verdict}"
    except Problem as problem:
        figures = f" | | | | {problem.summary}"
    print(f"{case}: {time.monotonic() - started:.0f} s", file=sys.stderr)
    return f"| {8 * nodes} × {gpu} | {name} | {figures} |"


def main(system_prefix, primus, *cases):
    with tempfile.TemporaryDirectory() as folder:
        prefix = like_amds.make_prefix(Path(folder), Path(system_prefix), primus)
        generation = Generation(prefix / "generations/1")
        shipped = sorted((generation.path / models.PRIMUS_CONFIGS).glob("*/*.yaml"))
        print("| GPUs | Config | Batch | State | Total | Allowed | Prediction |\n" + "|---" * 7 + "|")
        try:
            for case in cases or [
                f"{each.parent.name}/{each.stem.removesuffix('-pretrain')}" for each in shipped
            ]:
                print(row(generation, case), flush=True)
        finally:
            validation.close()
    used = resource.getrusage(resource.RUSAGE_CHILDREN)
    seconds, megabytes = used.ru_utime + used.ru_stime, used.ru_maxrss >> 10
    print(f"{seconds:.0f} s of processor time; the largest process took {megabytes} MiB", file=sys.stderr)


if __name__ == "__main__":
    main(*sys.argv[1:])
