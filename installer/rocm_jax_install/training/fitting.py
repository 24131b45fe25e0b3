"""Whether a training step fits its GPUs, and the largest batch that does."""

import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from typing import TYPE_CHECKING

from rocm_jax_install.base import console
from rocm_jax_install.base.errors import BadInput, Failure
from rocm_jax_install.cluster import variables
from rocm_jax_install.cluster.session import Node
from rocm_jax_install.cluster.variables import Settings
from rocm_jax_install.host import gpu_models
from rocm_jax_install.manifests.record import Installed
from rocm_jax_install.state.prefix import Generation
from rocm_jax_install.training import epochs, primus, step_memory
from rocm_jax_install.training.layers import INHERITED
from rocm_jax_install.training.recipe import BATCH, FITTED, Recipe
from rocm_jax_install.training.step_memory import Compiled, Device, Step
from rocm_jax_install.training.target import GPU_VARIABLE
from rocm_jax_install.training.validation import Resolved

if TYPE_CHECKING:
    from rocm_jax_install.training.preparation import Preparation

# A step that is too large by less than this share only gets a warning.
_TOLERANCE = 0.05
_MOST_COMPILES = 3
_UNCONFIRMED = "This is a prediction that no GPU has confirmed."
_WAY_PAST = "If you think that it is wrong, --no-validate starts the job without the check."


@dataclass(frozen=True)
class Gpus:
    """What the step is compiled for."""

    name: str
    count: int
    device: Device
    # Whether the job is known to get this model. If not, it is the largest of its architecture.
    is_known: bool
    # Whether the job may get more GPUs, or another architecture, on which the step could fit.
    may_be_better: bool


@dataclass(frozen=True)
class Fit:
    """What the check found. `batch` is set if one was chosen in place of the config's."""

    lines: Sequence[str] = ()
    warnings: Sequence[str] = ()
    predicted_gib: float | None = None
    allowed_gib: float | None = None
    batch: float | None = None

    def tell(self) -> None:
        for line in self.lines:
            console.say(line)
        for warning in self.warnings:
            console.warn(warning)


def find_gpus(record: Installed, recipe: Recipe, node: Node, settings: Settings) -> Gpus:
    """Raises `Failure` if their figures are unknown."""
    target, real = recipe.target, variables.gpus_of(node, settings)
    models = [each for each in gpu_models.MODELS if each.arch == target.arch and each.memory_gib]
    if real or target.gpu:
        models = [each for each in models if each.name == target.gpu]
    model = max(models, key=lambda each: each.memory_gib or 0, default=None)
    name, units, gib = (model.name, model.compute_units, model.memory_gib) if model else (target.gpu, 0, 0)
    if real:
        # A partition has only its share.
        units, gib = real[0].compute_units or units, round((real[0].memory_bytes or 0) / 2**30) or gib
    if not (target.arch and units and gib):
        raise Failure(f"the memory of {name or target.arch} GPUs is not known")
    is_known = bool(real or target.gpu)
    others = [each for each in gpu_models.MODELS if each.arch in record.arch and not is_known]
    has_larger = any((each.memory_gib or 0) > gib for each in others)
    may_be_better = has_larger or target.devices_per_node is None
    count = int(settings["NNODES"].value) * (target.devices_per_node or epochs.USUAL_GPUS)
    return Gpus(name or target.arch, count, Device(target.arch, units, gib), is_known, may_be_better)


def largest_batch(compile_at: Callable[[float], Compiled], start: float, limit: float) -> tuple[int, float]:
    """The largest whole batch below `start`, which is too large, and its GiB. If none fits, 0 and those of 1.

    Memory grows about in a line with the batch. The first guess takes all but the state to grow with it, so
    no larger batch can fit. Later guesses follow the last two compiles, and a fourth is not compiled.
    """
    first = compile_at(start)
    batch, total = start, first.total_gib
    slope = (total - first.state_gib) / batch
    for compiles in range(1, _MOST_COMPILES + 1):
        if batch <= 1:
            break
        steps_down = (total - limit) / slope if slope > 0 else batch
        guess = min(math.floor(batch - steps_down), math.ceil(batch) - 1)
        if compiles == _MOST_COMPILES:
            return max(0, guess), total - slope * (batch - max(1, guess))
        guess = max(1, guess)
        found = compile_at(guess)
        if found.error:
            raise Failure(f"at a batch of {guess}: {found.error}")
        if found.total_gib <= limit:
            return guess, found.total_gib
        batch, total, slope = guess, found.total_gib, (total - found.total_gib) / (batch - guess)
    return 0, total


def leaves_batch_open(recipe: Recipe) -> bool:
    """Real data, and a batch size that is neither the user's nor our own modest one."""
    choice = recipe.options.choices.get(BATCH)
    is_open = choice is not None and (choice.layer in INHERITED or choice.source == FITTED)
    return is_open and recipe.options["dataset_type"] != "synthetic"


def check(run: "Preparation", asked: Generation, node: Node, resolved: Resolved | None) -> Fit:
    """Raises `BadInput` if the step would fail on any GPUs that the job may get."""
    training, recipe, settings = run.training, run.recipe, run.settings[0]
    unchecked = Fit(batch=training.fitted_batch)
    if not (training.validate and recipe.on_gpus):
        return unchecked
    # With no queue to save, a guess at the GPUs is not worth a compile: the nodes will soon tell.
    if not (variables.gpus_of(node, settings) or recipe.target.gpu or run.is_preview or run.has_queue):
        return unchecked
    try:
        if not resolved:
            raise Failure("this MaxText cannot be asked")
        gpus = find_gpus(run.generation.record(), recipe, node, settings)
        step = Step(run.generation, asked, recipe, resolved, settings, gpus.device, run.environ)
        has_trained = training.resumes or run.survey().good is not None
        # A benchmark is there to ask the GPU, and a run that goes on unchanged has done so.
        refuses = not (training.benchmark or (has_trained and not run.changes) or gpus.may_be_better)
        if leaves_batch_open(recipe) and not (has_trained or training.benchmark):
            return _judge(step, gpus, recipe.options.within(*INHERITED)[BATCH].parsed, True, refuses)
        return replace(
            _judge(step, gpus, resolved.values[BATCH], False, refuses), batch=training.fitted_batch
        )
    except Failure as failure:
        return replace(unchecked, warnings=[f"The step's memory was not checked: {failure.summary}"])


def _judge(step: Step, gpus: Gpus, batch: float, may_lower: bool, refuses: bool) -> Fit:
    fraction, assumed = _fraction(step), _assumptions(step.recipe, gpus)
    limit, compiled = gpus.device.gib * fraction, step.compile(batch)
    where = f"{gpus.count:,} × {gpus.name}"
    if compiled.error:
        problem = f"The training step does not compile for {where}: {compiled.error}"
        if refuses and (gpus.is_known or len(step.generation.record().arch) == 1):
            raise BadInput(problem, details=_cures(compiled.error), hint=_WAY_PAST)
        return Fit(assumed, [problem])

    total, chosen, lines, warnings = compiled.total_gib, None, [], []
    if total > limit:
        smaller, smaller_total = largest_batch(step.compile, batch, limit)
        if may_lower and batch > 1:
            chosen = max(1, smaller)
            lines.append(f"Batch: {chosen} for each GPU, as {batch:g} would need {total:.1f} GiB.")
            batch, total = chosen, smaller_total
    if total > limit:
        problem = (
            f"At a batch of {batch:g}, the step needs {total:.1f} GiB on each of {where}, "
            f"and JAX may use {limit:.1f}"
        )
        ways = _ways_to_fit(step, smaller, smaller_total, fraction)
        if refuses and total > limit * (1 + _TOLERANCE):
            raise BadInput(problem, details=[*ways, *assumed], hint=f"{_UNCONFIRMED} {_WAY_PAST}")
        warnings.append(" ".join([f"{problem}, so it may run out of memory.", *ways]))
    elif not gpus.is_known and (small := " or ".join(_too_small(gpus, total / fraction))):
        outcome = "the batch will be lowered" if may_lower else "it will not fit"
        assumed.append(f"If the nodes have {small}, {outcome}.")
    lines.append(
        f"Memory: {total:.1f} GiB on each of {where}, of the {limit:.1f} that JAX may use "
        f"({fraction:g} of {gpus.device.gib}). {_UNCONFIRMED}"
    )
    return Fit([*lines, *assumed], warnings, round(total, 1), round(limit, 1), chosen)


def _fraction(step: Step) -> float:
    text = step_memory.memory_fraction(step.generation, step.settings)
    try:
        fraction = float(text)
    except ValueError:
        fraction = math.nan
    if not 0 < fraction < math.inf:
        raise BadInput(f"{primus.MEMORY_FRACTION} must be a share of the memory, such as 0.9, not `{text}`")
    return fraction


def _assumptions(recipe: Recipe, gpus: Gpus) -> list[str]:
    lines = []
    if not gpus.is_known:
        lines.append(
            f"Assumed: {gpus.name}, the largest {gpus.device.arch} GPU, until the nodes answer. "
            f"{GPU_VARIABLE}=MODEL names yours."
        )
    if recipe.target.devices_per_node is None:
        lines.append(f"Assumed: {epochs.USUAL_GPUS} GPUs a node. --gpus-per-node gives the number.")
    return lines


def _too_small(gpus: Gpus, needed_gib: float) -> list[str]:
    alike = (each for each in gpu_models.MODELS if each.arch == gpus.device.arch)
    return [each.name for each in alike if each.memory_gib and each.memory_gib < needed_gib]


def _cures(error: str) -> list[str]:
    if "platform tpu" in error:
        return ["One of the kernels is for TPUs. With experts, set megablox=false sparse_matmul=false."]
    if "Shared memory" in error:
        return ["One of the kernels is too large for this GPU. If you set attention=, leave it out."]
    return []


def _ways_to_fit(step: Step, batch: int, gib: float, fraction: float) -> list[str]:
    values = step.resolved.values
    if batch:
        ways = [
            f"The largest batch that fits is {BATCH}={batch}, with {gib:.1f} GiB. "
            "gradient_accumulation_steps makes a step of several."
        ]
    else:
        ways = ["Not even a batch of 1 fits."]
    if step.settings["NNODES"].value == "1" or values.get("dcn_fsdp_parallelism") == 1:
        ways.append(
            "To shard the weights over several nodes, set dcn_fsdp_parallelism=-1 dcn_data_parallelism=1."
        )
    else:
        ways.append("More nodes would each hold less of the weights.")
    if values.get("remat_policy") != "full":
        ways.append("remat_policy=full keeps fewer activations.")
    if values.get("attention") == "dot_product":
        ways.append(
            "attention=dot_product grows with the square of max_target_length; TransformerEngine's does not."
        )
    else:
        ways.append("A shorter max_target_length needs less.")
    if fraction < float(primus.USUAL_MEMORY_FRACTION):
        ways.append(f"{primus.MEMORY_FRACTION}={primus.USUAL_MEMORY_FRACTION} gives JAX more of each GPU.")
    return ways
