"""`train`: from a model's name to a training run."""

import contextlib
import os
import re
from collections.abc import Iterator
from dataclasses import asdict
from pathlib import Path
from typing import TYPE_CHECKING, Any

import click
from click.core import ParameterSource

from rocm_jax_install.base import console, files
from rocm_jax_install.base.errors import BadInput
from rocm_jax_install.base.text import format_table
from rocm_jax_install.commands import _nodes, _options
from rocm_jax_install.state.prefix import Generation, Prefix

if TYPE_CHECKING:
    from rocm_jax_install.cluster.session import Node
    from rocm_jax_install.runs.records import RunRecord
    from rocm_jax_install.training.preparation import Preparation
    from rocm_jax_install.training.restarts import Result

# A run remembers these flags, and the second kind too for a command that names no model and no nodes.
_WHAT = (
    *("data", "eval_data", "epochs", "tokenizer", "mllog"),
    *("source", "lora", "lora_alpha", "lora_dropout", "lora_targets"),
    *("precision", "tiny", "direct", "restarts", "hang_timeout", "env"),
)
_WHERE = ("nodes", "hosts", "gpus_per_node", "slurm", "ssh_config", "node_local")


@click.command(short_help="Train a model, on one node or many.")
@click.argument("model", required=False)
@click.argument("overrides", nargs=-1, metavar="[KEY=VALUE]...")
@_options.prefix_option
@click.option("--list", "list_models", is_flag=True, help="Show the models of this environment.")
@click.option(
    "--from",
    "source",
    metavar="NAME|DIR",
    help="Tune this model, in place of MODEL: OWNER/NAME on the Hugging Face Hub, its folder, or a run.",
)
@click.option(
    "--lora",
    type=click.IntRange(1, 4096),
    metavar="RANK",
    help="Train adapters of this rank, and nothing else.",
)
@click.option(
    "--lora-alpha",
    type=click.FloatRange(0, 1e6, min_open=True),
    metavar="A",
    help="An adapter counts A/RANK times. [default: 2 × RANK]",
)
@click.option(
    "--lora-dropout",
    type=click.FloatRange(0, 1, max_open=True),
    metavar="P",
    help="Drop this share of the adapters' inputs. [default: 0]",
)
@click.option("--lora-targets", metavar="LIST", help="Such as q_proj,v_proj. [default: all that can be]")
@click.option(
    "--data",
    metavar="PATH|NAME",
    multiple=True,
    help="A file, folder or quoted glob, or OWNER/NAME[@REVISION] on the Hugging Face Hub. Repeatable.",
)
@click.option("--eval-data", metavar="PATH|NAME", multiple=True, help="Text to evaluate on, as for --data.")
@click.option(
    "--epochs",
    type=click.FloatRange(0, 1e6, min_open=True),
    metavar="N",
    help="Read --data N times, in place of steps=. [default: 1]",
)
@click.option(
    "--tokenizer", metavar="PATH|NAME", help="A file or folder, or a model on the Hugging Face Hub."
)
@click.option(
    "--precision",
    type=click.Choice(["bf16", "fp8"], case_sensitive=False),
    help="fp8 is the GPU's own eight-bit format. [default: bf16]",
)
@click.option("--tiny", is_flag=True, help="Shrink the model so that it runs anywhere.")
@click.option("--direct", is_flag=True, help="Go straight to MaxText, without Primus.")
@click.option(
    "--output",
    metavar="DIR",
    type=click.Path(file_okay=False),
    help="The run's folder. It alone is enough to resume the run. [default: runs/MODEL-TIME]",
)
@click.option(
    "--restarts",
    type=click.IntRange(0),
    default=0,
    metavar="N",
    help="Resume up to N times: after a time limit, preemption, a lost node, a crash or a hang.",
)
@click.option(
    "--mllog",
    metavar="FILE",
    type=click.Path(dir_okay=False),
    callback=lambda _context, _option, path: path and str(_options.absolute(path)),
    help="Write an MLPerf result log of the way to target_eval_loss=LOSS.",
)
@_nodes.node_options
@_nodes.node_local_option
@_nodes.hang_option
@click.option("--verbose", "-v", is_flag=True, help="Also show the first node's whole log.")
@click.option("--no-validate", is_flag=True, help="Do not ask MaxText about the options before starting.")
@click.option("--no-screen", is_flag=True, help="Do not check the GPUs and network of several nodes first.")
@click.option("--dry-run", is_flag=True, help="Check, then show each option and variable with its source.")
@_nodes.sbatch_option
@_options.json_option
def command(model: str | None, overrides: tuple[str, ...], **options: Any) -> None:
    """Train MODEL from random weights, or tune the one of --from, on your --data or else on synthetic data.

    MODEL is a name from --list, a MAD tag, or a MaxText config file. Each KEY=VALUE is an option of MaxText.

    \b
      rocm-jax-install train llama2-7b --tiny
      rocm-jax-install train llama3.3-70b --precision fp8 --nodes 4 steps=100
      rocm-jax-install train llama3.1-8b --data corpus/ --tokenizer NAME --output runs/first --restarts 5
      rocm-jax-install train --from HuggingFaceTB/SmolLM2-135M-Instruct --data chat.jsonl --lora 16
      rocm-jax-install train --output runs/first steps=40000
    """
    from rocm_jax_install.env.child_env import user_variables
    from rocm_jax_install.runs.folder import RunFolder
    from rocm_jax_install.training import (
        compilation_cache,
        description,
        launch,
        preparation,
        recipe,
        restarts,
        resuming,
    )

    if options["list_models"]:
        return _list(_options.find_prefix(options["prefix"]).require_active(), options["as_json"])
    if model and "=" in model:
        overrides, model = (model, *overrides), None
    folder = _options.absolute(options["output"]) if options["output"] else None
    earlier = RunFolder(folder).record() if folder else None
    resumes = bool(folder and earlier and resuming.has_checkpoints(RunFolder(folder), earlier))
    if model and options["source"] and not recipe.is_config(model):
        raise BadInput(f"`{model}` does not go with --from, which names the model", hint="Leave one out.")
    names_model = bool(model or options["source"])
    if names_model and not resumes:
        earlier = None
    if earlier:
        options |= _remembered_flags(
            earlier, options, is_whole_command=names_model, sets_steps="steps" in _parse(overrides)
        )
    model = model or _remembered_model(earlier, options["source"])

    prefix, environ = _prefix(options, earlier), user_variables()
    generation = prefix.require_active()
    if earlier and resumes:
        generation = resuming.generation_for(earlier, generation)
    _options.mark_in_use(generation)
    request = _nodes.for_generation(_nodes.chosen_nodes(options), generation)
    context = click.get_current_context()
    training = recipe.Training(
        folder=folder or context.with_resource(_new_folder(str(options["source"] or model), options)),
        model=model,
        source=options["source"],
        mllog=Path(options["mllog"]) if options["mllog"] else None,
        overrides=_parse(overrides),
        precision=options["precision"],
        tiny=options["tiny"],
        direct=options["direct"],
        hang_timeout=options["hang_timeout"],
        data=options["data"],
        eval_data=options["eval_data"],
        epochs=options["epochs"],
        tokenizer=options["tokenizer"],
        restarts=options["restarts"],
        validate=not options["no_validate"],
        screens=not options["no_screen"],
        compilation_cache=compilation_cache.folder_for(generation, environ),
        flags={name: options[name] for name in (*_WHAT, *_WHERE)},
        earlier=earlier,
        resumes=resumes,
    )
    if earlier:
        training = resuming.with_earlier_paths(training)

    if options["sbatch"]:
        # With the folder fixed, a requeued job goes on. What it needs from the network is fetched now.
        flags = {**options, "output": training.folder}
        script = _nodes.batch_script(
            request, prefix.path, flags, [model, *overrides] if model else list(overrides)
        )
        if options["dry_run"] or not (training.data or training.tokenizer or training.source):
            launch.describe(generation, training, request, environ, is_shown=False)
            return console.emit(script)
        with preparation.prepared(generation, training, request, environ) as run:
            console.say("\n".join(description.data(run)))
            return console.emit(script)
    if options["dry_run"]:
        return console.emit(launch.describe(generation, training, request, environ))
    with preparation.prepared(generation, training, request, environ) as run:
        result = restarts.train(run, _echo if options["verbose"] else None)
    if options["as_json"]:
        console.emit_json(_as_data(run, result))
    return _summarise(run, result)


def _remembered_flags(
    earlier: "RunRecord", options: dict[str, Any], is_whole_command: bool, sets_steps: bool
) -> dict[str, Any]:
    source = click.get_current_context().get_parameter_source
    given = {name for name in options if source(name) != ParameterSource.DEFAULT}
    if sets_steps:
        given.add("epochs")
    names = _WHAT if is_whole_command or given & {"nodes", "hosts"} else (*_WHAT, *_WHERE)
    remembered = earlier.command.flags
    flags = {name: remembered[name] for name in names if name in remembered and name not in given}
    variables = {word.partition("=")[0]: word for word in (*remembered.get("env", ()), *options["env"])}
    return {**flags, "env": list(variables.values())}


def _remembered_model(earlier: "RunRecord | None", source: str | None) -> str | None:
    if source:
        return earlier.command.model if earlier else None
    if not earlier:
        hint = (
            "For example llama2-7b; --list shows them all. --from NAME tunes a published one, "
            "and --output with a run's folder resumes that run."
        )
        raise BadInput("Name a model to train", hint=hint)
    if not earlier.command.model:
        raise BadInput(
            "This run is from a release that did not record its whole command",
            hint="Repeat that command once. After that, --output alone is enough.",
        )
    return earlier.command.model


def _prefix(options: dict[str, Any], earlier: "RunRecord | None") -> Prefix:
    if earlier and not _options.optional_prefix(options["prefix"]):
        return Generation(Path(earlier.generation)).prefix
    return _options.find_prefix(options["prefix"])


def _echo(node: "Node", line: str) -> None:
    if node.rank == 0:
        console.say(line)


def _parse(overrides: tuple[str, ...]) -> dict[str, str]:
    for word in overrides:
        if not re.match(r"[A-Za-z_][\w.]*=", word):
            hint = "For several files, quote the glob or repeat --data." if os.path.exists(word) else None
            raise BadInput(
                f"`{word}` is not KEY=VALUE", hint=hint or "MaxText's options look like steps=100."
            )
    return dict(word.partition("=")[::2] for word in overrides)


@contextlib.contextmanager
def _new_folder(model: str, options: dict[str, Any]) -> Iterator[Path]:
    """Made at once, so that no other command takes the name. It goes again if the command is refused."""
    from rocm_jax_install.runs.folder import remove_if_empty
    from rocm_jax_install.training.paths import safe_name

    runs, name = Path.cwd() / "runs", safe_name(Path(model).name)
    new = [] if runs.exists() else [runs]
    if options["dry_run"] or not files.can_write(runs):
        yield files.dated(runs / name)
        return
    folder = files.new_folder(runs, name)
    try:
        yield folder
    except BaseException:
        remove_if_empty(folder, *new)
        raise


def _list(generation: Generation, as_json: bool) -> None:
    from rocm_jax_install.training import models

    found = [
        (model.name, model.name in models.LISTED, sorted({folder for folder, _ in model.primus}))
        for model in models.catalogue(generation).values()
    ]
    if as_json:
        rows = [{"name": name, "in_amd_guide": listed, "primus": gpus} for name, listed, gpus in found]
        return console.emit_json({"format": 1, "models": rows})
    table = [
        [name, f"Primus ({', '.join(gpus)})" if gpus else "MaxText", "yes" if listed else ""]
        for name, listed, gpus in found
    ]
    return console.emit(format_table([["MODEL", "THROUGH", "IN AMD'S GUIDE"], *table]))


def _as_data(run: "Preparation", result: "Result") -> dict[str, Any]:
    outcome = result.outcome
    attempt = outcome.attempt if outcome else None
    steps = {"first_step": outcome and outcome.first_step, "last_step": outcome and outcome.last_step}
    return {
        "format": 1,
        "status": "failed" if result.failure else "requeued" if result.is_requeued else "passed",
        "ending": outcome.verdict.ending if outcome else "finished",
        "resumed_from": attempt and attempt.resumed_from,
        "checkpoint": run.survey().good,
        "reason": result.failure and result.failure.summary,
        "model": run.recipe.name,
        "route": run.recipe.route,
        "config": str(run.recipe.config),
        "folder": str(run.folder.path),
        "nodes": attempt.nodes if attempt else [],
        "gpus_per_node": run.recipe.target.devices_per_node or 0,
        "logs": list(map(str, run.folder.logs(attempt))) if attempt else [],
        # JSON has no NaN.
        **{name: asdict(step) if step and step.finite else None for name, step in steps.items()},
        "seconds": attempt.ended - attempt.started if attempt and attempt.ended else 0,
    }


def _summarise(run: "Preparation", result: "Result") -> None:
    from rocm_jax_install.training import conclusion

    if result.failure:
        raise result.failure
    if result.is_requeued:
        return console.say("The job is back in the queue.")
    return console.say(conclusion.last_line(run, result.outcome))
