"""A launch in words: a few lines for the terminal, and in full for a dry run and launch.txt."""

from collections.abc import Sequence

from rocm_jax_install.base import console
from rocm_jax_install.base.redact import MASK
from rocm_jax_install.base.text import plural
from rocm_jax_install.cluster import preview
from rocm_jax_install.cluster.session import Node
from rocm_jax_install.cluster.variables import Settings
from rocm_jax_install.runs.folder import BASE_MODEL
from rocm_jax_install.training import base_model, outline, ranks
from rocm_jax_install.training.corpus import Corpus
from rocm_jax_install.training.layers import Choice, Layer
from rocm_jax_install.training.preparation import Preparation
from rocm_jax_install.training.recipe import Recipe
from rocm_jax_install.training.resuming import is_secret

_DATA_OPTIONS = {
    "hf": ("hf_path", "hf_name", "hf_data_dir", "hf_train_files"),
    "grain": ("grain_train_files", "grain_train_mixture_config_path"),
    "tfds": ("dataset_name", "dataset_path"),
}


def route(recipe: Recipe) -> str:
    if recipe.why_direct:
        return f"straight with MaxText ({recipe.why_direct})"
    return f"through `primus-cli direct`, with {recipe.config.parent.name}/{recipe.config.name}"


def _data(run: Preparation) -> str:
    if not run.training.data:
        values, kind = run.recipe.options, run.recipe.options["dataset_type"]
        return " ".join(
            [str(kind), *(f"{key}={values[key]}" for key in _DATA_OPTIONS.get(kind, ()) if values.get(key))]
        )
    return _counted(run.training.data, run.training.corpus)


def _counted(names: Sequence[str], corpus: Corpus | None) -> str:
    return ", ".join(names) + (f" ({corpus.describe()})" if corpus else "")


def data(run: Preparation) -> list[str]:
    training, lines = run.training, [f"Data: {_data(run)}"]
    if training.eval_data:
        lines.append(f"Evaluation data: {_counted(training.eval_data, training.eval_corpus)}")
    return lines


def _source(run: Preparation) -> str | None:
    source, base = run.training.source, run.training.base
    if base and base.commit:
        return f"{source}, commit {base.commit[:12]}"
    step = run.origins[BASE_MODEL].contents.get("step") if BASE_MODEL in run.origins else None
    return source if step is None else f"{source}, step {step}"


def summary(run: Preparation) -> list[str]:
    """Names the data and the checkpoints, and says what differs from what the user may expect."""
    recipe, lines = run.recipe, data(run)
    step, per_node = run.survey().good, recipe.target.devices_per_node
    if tokenizer := run.tokenizer:
        lines.append(f"Tokenizer: {tokenizer.name} ({tokenizer.type}, {tokenizer.size:,} ids)")
    resumes = step is not None if recipe.checkpoints else run.training.resumes
    lines += outline.lines(recipe.options, per_node and per_node * len(run.settings), resumes, _source(run))
    if (base := run.origins.get(BASE_MODEL)) and (error := base.contents.get("logit_error")) is not None:
        lines.append(base_model.proof_line(error))
    if recipe.keeps_checkpoints:
        period = recipe.options.get("checkpoint_period")
        every = f"every {plural(period, 'step')}, " if isinstance(period, int) else ""
        lines.append(f"Checkpoints: {every}in {recipe.checkpoints_place}")
    if step is not None:
        lines.append(f"Resuming from the checkpoint of step {step}.")
    if run.changes:
        lines += ["Changed since the last launch:", *(f"  {change}" for change in run.changes)]
    return [*lines, *run.fit.lines, *recipe.notes]


def _row(key: str, choice: Choice, remark: str = "") -> str:
    value = MASK if is_secret(key, choice.value) else choice.value
    return f"  {ranks.argument(key, value):<48}  # {choice.source}{remark}"


def _from_primus(recipe: Recipe) -> list[str]:
    options = recipe.options
    shape = {key: each for key, each in options.within(Layer.PRESET).items() if "Primus" in each.source}
    rows = []
    for key, choice in (options.within(Layer.PRIMUS) | shape).items():
        remark = "" if options[key] == choice.value else f"; replaced ({options.choices[key].source})"
        rows.append(_row(key, choice, remark))
    return rows


def in_full(run: Preparation, nodes: Sequence[Node], settings: Sequence[Settings]) -> str:
    recipe = run.recipe
    lines = [f"Model: {recipe.name}, {route(recipe)}", *summary(run)]
    lines += [f"Warning: {each}" for each in run.warnings]
    if recipe.route == "primus":
        lines += ["", "Options that Primus's own files set:", *_from_primus(recipe)]
    lines += ["", "Options, in a copy of that config:" if recipe.route == "primus" else "Options:"]
    lines += [_row(key, choice) for key, choice in recipe.options.shown().items()]
    command = ranks.command(recipe, run.generation, nodes[0], ["OPTIONS"])
    launch = preview.describe(run.request, run.environ, run.generation.record(), nodes, settings, command)
    return console.plain("\n".join([*lines, "", launch]))
