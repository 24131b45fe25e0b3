"""What Slurm is asked for: the user's options, completed to whole nodes with their GPUs."""

import collections
import re
import shlex
from collections.abc import Mapping, Sequence

from rocm_jax_install.base.errors import BadInput
from rocm_jax_install.cluster.hosts import Nodes
from rocm_jax_install.cluster.launchers.slurm_queries import GPUS_UNKNOWN, gpu_count, query
from rocm_jax_install.host import gpu_models
from rocm_jax_install.host.gpu_models import GpuModel

_GPU_OPTION = re.compile(
    r"-G|--gpus|--ntasks-per-gpu|(--(gres|tres-per-task)=)?(.*,)?(gres[:/])?gpu[:=]|--gres=gpu"
)
_CPU_OPTIONS = ("-c", "--cpus")
_SHARING_OPTIONS = (*_CPU_OPTIONS, "-s", "--oversubscribe", "--exclusive=")


def asks_for_gpus(options: Sequence[str]) -> bool:
    return any(map(_GPU_OPTION.match, options))


def _has(options: Sequence[str], *starts: str) -> bool:
    return any(option.startswith(starts) for option in options)


def _value(options: Sequence[str], short: str, long: str) -> str | None:
    """The last value of an option, however it is spelt."""
    found = None
    for word, following in zip(options, [*options[1:], None], strict=False):
        if word in (short, long):
            found = following
        elif word.startswith((f"{long}=", short)):
            found = word.removeprefix(f"{long}=").removeprefix(short)
    return found


def _allowed_nodes(options: Sequence[str], env: Mapping[str, str]) -> list[list[str]]:
    """The partition, features, CPUs and generic resources of each node that the options allow."""
    partition = (
        _value(options, "-p", "--partition") or env.get("SALLOC_PARTITION") or env.get("SBATCH_PARTITION")
    )
    listed = _value(options, "-w", "--nodelist")
    features = set(re.findall(r"[A-Za-z][\w.-]*", _value(options, "-C", "--constraint") or ""))
    command = ["sinfo", "--noheader", "--Node", "--format=%P|%f|%c|%G"]
    if partition:
        command.append(f"--partition={partition}")
    # With a slash, it names a file.
    if listed and "/" not in listed:
        command.append(f"--nodes={listed}")
    rows = [row for line in query(command, env, GPUS_UNKNOWN) if len(row := line.split("|")) == 4]
    if not partition:
        # A star marks the default partition.
        rows = [row for row in rows if row[0].endswith("*")] or rows
    return [row for row in rows if features.intersection(row[1].split(","))] or rows


def gpu_model(options: Sequence[str], env: Mapping[str, str]) -> GpuModel | None:
    """The type that the options ask for, or that all the allowed GPU nodes have as a type or a feature."""
    if asked := gpu_models.by_name(" ".join(filter(_GPU_OPTION.match, options))):
        return asked
    rows = [row for row in _allowed_nodes(options, env) if gpu_count(row[3])]
    found = {gpu_models.by_name(gres) or gpu_models.by_name(features) for _, features, _, gres in rows}
    return found.pop() if len(found) == 1 else None


def usual_node(options: Sequence[str], env: Mapping[str, str]) -> tuple[int, int]:
    """The GPUs and CPUs of the commonest kind of node that the options allow. GPU nodes come first."""
    rows = _allowed_nodes(options, env)
    kinds = collections.Counter((gpu_count(gres), int(cpus)) for _, _, cpus, gres in rows)
    return max(kinds, key=lambda kind: (kind[0] > 0, kinds[kind], kind), default=(0, 0))


def allocation_options(request: Nodes, env: Mapping[str, str]) -> list[str]:
    """Whole nodes with their GPUs, unless the user's options share them. Slurm's default is one CPU."""
    given = request.options
    options = ["--job-name=rocm-jax", f"--nodes={request.count}", "--ntasks-per-node=1"]
    is_shared = _has(given, *_SHARING_OPTIONS)
    if not is_shared:
        options.append("--exclusive")
        if not _has(given, "--mem"):
            options.append("--mem=0")

    lacks_gpus = (request.needs_gpus or request.gpus_per_node) and not asks_for_gpus(given)
    lacks_cpus = is_shared and not _has(given, *_CPU_OPTIONS)
    if not (lacks_gpus or lacks_cpus):
        return [*options, *given]
    gpus, cpus = usual_node(given, env)
    wanted = request.gpus_per_node or gpus
    if lacks_cpus and cpus:
        share = cpus * min(wanted, gpus) // gpus if gpus else cpus
        options.append(f"--cpus-per-task={max(1, share)}")
    options += given
    if lacks_gpus and gpus:
        # Only the last --gres counts, so the user's other resources go into ours.
        others = _value(given, "--gres=", "--gres")
        options.append(f"--gres=gpu:{wanted},{others}" if others else f"--gres=gpu:{wanted}")
    return options


def excluding(options: Sequence[str], node: str) -> list[str]:
    """Only the last --exclude counts, so it repeats the earlier one."""
    earlier = _value(options, "-x", "--exclude")
    return [*options, f"--exclude={earlier},{node}" if earlier else f"--exclude={node}"]


def batch_directives(request: Nodes, env: Mapping[str, str], *, requeues: bool) -> list[str]:
    if any("\n" in option for option in request.options):
        raise BadInput("--slurm: a batch script cannot hold an option with a line break")
    lines: list[list[str]] = []
    if requeues:
        # A requeued job would empty its output file. The user's own options come later, and win.
        lines += [["--requeue"], ["--open-mode=append"]]
    for word in allocation_options(request, env):
        # An option and its value may be two words, and belong on one line.
        if word.startswith("-"):
            lines.append([word])
        else:
            lines[-1].append(word)
    return [f"#SBATCH {shlex.join(words)}" for words in lines]
