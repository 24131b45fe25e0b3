"""The options that follow from --data: where MaxText finds it, the steps, and the batch of a resumed run."""

import glob
import math
from collections.abc import Mapping
from pathlib import Path
from typing import TYPE_CHECKING, Any

from rocm_jax_install.base.errors import BadInput
from rocm_jax_install.base.text import plural
from rocm_jax_install.runs.folder import EVALUATION_DATA, TRAINING_DATA
from rocm_jax_install.training.configs import Table
from rocm_jax_install.training.corpus import Corpus
from rocm_jax_install.training.layers import USERS, Layer, Options

if TYPE_CHECKING:
    from rocm_jax_install.training.recipe import Training

_BATCH, _ACCUMULATION = "per_device_batch_size", "gradient_accumulation_steps"
_SEGMENTS = "max_segments_per_seq"
USUAL_GPUS = 8
_MANY_EVALUATION_BATCHES = 1000
# These act in MaxText's own pipelines, or take rows out of a batch.
_NOT_WITH_OUR_BATCHES = {
    "use_truncation": "A long document is continued in the next sequence.",
    "use_sft": "A column `messages` is read as conversations, with the answers as targets.",
    "use_chat_template": "A column `messages` is read with the tokenizer's own template.",
    "chat_template_path": "Put the template in the tokenizer's folder, as chat_template.jinja.",
    "enable_rampup_batch_size": "The global batch is the same in every step.",
    "use_multimodal": "It reads only text.",
}


def has_text_copies(training: "Training") -> bool:
    """Whether the run began under the first release. Its place in the data is Grain's, in its checkpoints."""
    began = training.earlier.copies.get(TRAINING_DATA) if training.earlier and training.resumes else None
    return began is not None and not Corpus.of(began.contents)


def our_batches(training: "Training") -> Table | None:
    """The copies from which the ranks make their batches."""
    if not training.data or has_text_copies(training):
        return None
    evaluation = {"eval": str(training.folder / EVALUATION_DATA)} if training.eval_data else {}
    return {"train": str(training.folder / TRAINING_DATA), **evaluation}


def reading(training: "Training", name: str) -> Table:
    """What points MaxText to a copy. Under `hf`, it takes packing for real and saves no place in the data."""
    if not has_text_copies(training):
        return {"dataset_type": "hf", "hf_path": training.folder / name} if name == TRAINING_DATA else {}
    # In Grain's patterns, a semicolon would start a mixture.
    pattern = Path(glob.escape(str(training.folder / name)).replace(";", "?"), "*.array_record")
    if name == EVALUATION_DATA:
        return {"grain_eval_files": pattern}
    return {"dataset_type": "grain", "grain_file_type": "arrayrecord", "grain_train_files": pattern}


def global_batch(values: Mapping[str, Any], devices: int) -> int:
    """The sequences of a step, as MaxText counts them. What it will refuse counts as one."""
    each, accumulation = values.get(_BATCH, 1), values.get(_ACCUMULATION, 1)
    if not isinstance(each, int | float) or not isinstance(accumulation, int):
        return 1
    return max(1, int(each * devices) * accumulation)


def add(options: Options, training: "Training", nodes: int, per_node: int | None, on_cpu: bool) -> list[str]:
    """Returns lines for the user. `per_node` is None until the nodes have answered."""
    if training.epochs and math.isnan(training.epochs):
        raise BadInput("--epochs must be a number")
    if training.epochs and not our_batches(training):
        problem = "This run's data was copied by a release that did not count it"
        raise BadInput(problem if training.data else "--epochs needs --data", hint="Set steps=N instead.")
    if not training.data:
        return []
    if has_text_copies(training):
        _add_grains_options(options, training, on_cpu)
        return []
    for key, instead in _NOT_WITH_OUR_BATCHES.items():
        if options.is_from(key, *USERS) and options[key] and options[key] != _base(options, key):
            raise BadInput(f"{key} does not go with --data", hint=instead)
    for key in training.overrides:
        if key.startswith(("grain_", "hf_train_files", "hf_eval_files")):
            raise BadInput(f"{key} would be ignored: --data does not go through MaxText's own readers")
    if training.eval_data:
        options.add(Layer.DEFAULT, "all of --eval-data", {"eval_steps": -1, "hf_eval_split": "validation"})
    elif isinstance(interval := options.get("eval_interval"), int) and interval > 0:
        raise BadInput("eval_interval needs --eval-data")
    devices = nodes * (per_node or USUAL_GPUS)
    batch = _keep_batch(options, training, devices if per_node else None) or global_batch(options, devices)
    notes = _add_steps(options, training, batch)
    if training.eval_corpus and options["eval_steps"] == -1:
        batches = training.eval_corpus.steps(global_batch({_BATCH: options.get(_BATCH)}, devices))
        if batches > _MANY_EVALUATION_BATCHES:
            notes.append(f"Each evaluation takes about {batches:,} batches. eval_steps=N stops it sooner.")
    return notes + _add_segments(options, training)


def _base(options: Options, key: str) -> object:
    """A copy of base.yml holds `use_truncation: true` without meaning it."""
    base = options.within(Layer.BASE).get(key)
    return base.value if base and not options.is_from(key, Layer.COMMAND_LINE) else None


def _add_grains_options(options: Options, training: "Training", on_cpu: bool) -> None:
    values: Table = {"use_truncation": False}
    if on_cpu:
        values |= {"grain_worker_count": 0, "grain_worker_count_eval": 0}
    if training.eval_data:
        values |= {"eval_steps": 2 if training.tiny else 20, "generate_padding_batch_eval": True}
    options.add(Layer.DEFAULT, "as the run began", values)


def _add_steps(options: Options, training: "Training", batch: int) -> list[str]:
    """Of --epochs and steps=N, the one that was given last holds."""
    if training.epochs and "steps" in training.overrides:
        raise BadInput("--epochs sets steps itself", hint="Leave out --epochs, or steps=.")
    if training.epochs and options.is_from("steps", Layer.COMMAND_LINE):
        options.drop("steps")
    limit = options["num_epoch"] if options.is_from("num_epoch", Layer.COMMAND_LINE) else None
    if not isinstance(limit, int | None) or (limit is not None and limit < 1):
        raise BadInput(f"num_epoch must be a whole number, and not {limit}", hint="--epochs takes fractions.")
    corpus, epochs = training.corpus, training.epochs or limit or 1
    layer = Layer.FLAG if training.epochs else Layer.DEFAULT
    if not corpus:
        options.add(layer, "a placeholder, until the data has been copied and counted", {"steps": 1})
        return (
            [f"The steps will be those of {epochs:g} × the data."] if options.is_from("steps", layer) else []
        )
    options.add(layer, "--epochs" if training.epochs else "the data", {"steps": corpus.steps(batch, epochs)})
    steps, per_epoch = options["steps"], corpus.steps(batch)
    if not isinstance(steps, int) or steps < 1:
        return []
    if limit and steps > limit * per_epoch:
        raise BadInput(
            f"The data lasts for {limit * per_epoch:,} of the {steps:,} steps, with num_epoch={limit}",
            hint="Raise num_epoch. Without it, the data is repeated for as many steps as you ask.",
        )
    return [f"Epochs: {round(steps / per_epoch, 3):g}, at {plural(per_epoch, 'step')} each"]


def _add_segments(options: Options, training: "Training") -> list[str]:
    """TransformerEngine's attention is wrong for a sequence with more documents than it was built for."""
    limit, corpus = options.get(_SEGMENTS), training.corpus
    if not corpus or not isinstance(limit, int) or limit < 1:
        return []
    most = max(each.segments for each in (corpus, training.eval_corpus) if each)
    if most > limit and options.is_from(_SEGMENTS, *USERS):
        raise BadInput(
            f"This run's data is packed with up to {most} documents a sequence: {_SEGMENTS}={most}"
        )
    if most > limit:
        options.add(Layer.DEFAULT, "as the data is packed", {_SEGMENTS: most})
    if corpus.segments == limit and corpus.filled < 0.5:
        return [f"{1 - corpus.filled:.0%} of each step is padding. A new run can raise {_SEGMENTS}={limit}."]
    return []


def _keep_batch(options: Options, training: "Training", devices: int | None) -> int | None:
    """A step's rows follow from the global batch, so a resumed run keeps it. Returns it, for such a run."""
    earlier = training.earlier if training.resumes else None
    if not earlier or not earlier.options.get("devices"):
        return None
    batch = global_batch(earlier.options, earlier.options["devices"])
    if devices is None or global_batch(options, devices) == batch:
        return batch
    configured = options.within(Layer.CONFIG).items()
    given = {key for key, each in configured if earlier.command.configured.get(key) != each.value}
    given = (given | training.overrides.keys()) & {_BATCH, _ACCUMULATION}
    # No device gets more sequences at once than it had, for which it may have no memory.
    most, whole = options.get(_BATCH), batch // devices if batch % devices == 0 else 0
    sizes: list[float] = [size for size in range(whole, 0, -1) if whole % size == 0]
    if _BATCH in given:
        sizes = [most] if isinstance(most, int | float) else []
    elif _ACCUMULATION not in given:
        sizes = [size for size in sizes if size <= max(1, earlier.options.get(_BATCH, 1))]
    for size in sizes:
        values = {_BATCH: size, _ACCUMULATION: batch // global_batch({_BATCH: size}, devices)}
        is_as_given = all(options[key] == values[key] for key in given)
        if is_as_given and values[_ACCUMULATION] and global_batch(values, devices) == batch:
            ours = {key: value for key, value in values.items() if key not in given}
            options.add(Layer.COPY, f"keeps the run's global batch of {batch}", ours)
            return batch
    raise BadInput(
        f"This run's place in its data needs a global batch of {plural(batch, 'sequence')}",
        details=[f"On {plural(devices, 'device')}, this command makes {global_batch(options, devices)}."],
        hint=f"{_BATCH} × {_ACCUMULATION} must be {batch / devices:g}. "
        "Or give another --output, and load_parameters_path=CHECKPOINT/items to start from these weights.",
    )
