"""`train`: from a model's name to a training run."""

import itertools
import os
import re
import time
from dataclasses import asdict
from pathlib import Path
from typing import TYPE_CHECKING, Any

import click

from rocm_jax_install.base import console
from rocm_jax_install.base.errors import BadInput
from rocm_jax_install.base.text import format_duration, format_table
from rocm_jax_install.commands import _nodes, _options
from rocm_jax_install.state.prefix import Generation

if TYPE_CHECKING:
    from rocm_jax_install.training.launch import TrainingResult


@click.command(short_help="Train a model, on one node or many.")
@click.argument("model", required=False)
@click.argument("overrides", nargs=-1, metavar="[KEY=VALUE]...")
@_options.prefix_option
@click.option("--list", "list_models", is_flag=True, help="Show the models of this environment.")
@click.option(
    "--data",
    metavar="PATH|NAME",
    multiple=True,
    help="Your text: a file, folder or quoted glob, or a data set on the Hugging Face Hub. Repeatable.",
)
@click.option("--eval-data", metavar="PATH|NAME", multiple=True, help="Text to evaluate on, as for --data.")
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
    help="The run's folder. Give it again to resume. [default: runs/MODEL-TIME]",
)
@click.option(
    "--restarts",
    type=click.IntRange(0),
    default=0,
    metavar="N",
    help="Resume up to N times: after a time limit, preemption, a lost node, a crash or a hang.",
)
@_nodes.node_options
@_nodes.node_local_option
@_nodes.hang_option
@click.option("--verbose", "-v", is_flag=True, help="Also show the first node's whole log.")
@click.option("--no-validate", is_flag=True, help="Do not ask MaxText about the options before starting.")
@click.option("--dry-run", is_flag=True, help="Check, then show each option and variable with its source.")
@_nodes.sbatch_option
@_options.json_option
def command(model: str | None, overrides: tuple[str, ...], **options: Any) -> None:
    """Train MODEL, on your --data or else on synthetic data.

    MODEL is a name from --list, a MAD tag, or a MaxText config file. Each KEY=VALUE is an option of MaxText.

    \b
      rocm-jax-install train llama2-7b --tiny
      rocm-jax-install train llama3.3-70b --precision fp8 --nodes 4 steps=100
      rocm-jax-install train llama3.1-8b --data corpus/ --tokenizer NAME --output runs/first --restarts 5
    """
    from rocm_jax_install.env.child_env import user_variables
    from rocm_jax_install.training import compilation_cache, launch, preparation, recipe, restarts, run_folder

    prefix, nodes = _options.find_prefix(options["prefix"]), _nodes.chosen_nodes(options)
    generation, user = prefix.require_active(), user_variables()
    if options["list_models"]:
        return _list(generation, options["as_json"])
    if not model or "=" in model:
        raise BadInput("Name a model to train", hint="For example llama2-7b; --list shows them all.")
    folder = _options.absolute(options["output"]) if options["output"] else _new_folder(model)
    generation = run_folder.generation_for(folder, generation)
    _options.mark_in_use(generation)
    nodes = _nodes.for_generation(nodes, generation)
    training = recipe.Training(
        folder=folder,
        model=model,
        overrides=_parse(overrides),
        precision=options["precision"],
        tiny=options["tiny"],
        direct=options["direct"],
        hang_timeout=options["hang_timeout"],
        data=options["data"],
        eval_data=options["eval_data"],
        tokenizer=options["tokenizer"],
        needs_tokenizer_now=True,
        restarts=options["restarts"],
        validate=not options["no_validate"],
        compilation_cache=compilation_cache.folder_for(generation, user),
    )
    if options["sbatch"]:
        # With the folder fixed, a requeued job goes on. What it needs from the network is fetched now.
        script = _nodes.batch_script(nodes, prefix.path, {**options, "output": folder}, [model, *overrides])
        if (training.data or training.tokenizer) and not options["dry_run"]:
            with preparation.prepared(generation, training, nodes, user):
                return console.emit(script)
        launch.describe(generation, training, nodes, user)
        return console.emit(script)
    if options["dry_run"]:
        return console.emit(launch.describe(generation, training, nodes, user))
    echo: launch.OnLine = lambda node, line: None if node.rank else console.say(line)  # noqa: E731
    outcome = restarts.train(generation, training, nodes, user, echo if options["verbose"] else None)
    return _summarise(outcome, training.folder, options["as_json"])


def _parse(overrides: tuple[str, ...]) -> dict[str, str]:
    for word in overrides:
        if not re.match(r"[A-Za-z_][\w.]*=", word):
            hint = "For several files, quote the glob or repeat --data." if os.path.exists(word) else None
            raise BadInput(
                f"`{word}` is not KEY=VALUE", hint=hint or "MaxText's options look like steps=100."
            )
    return dict(word.partition("=")[::2] for word in overrides)


def _new_folder(model: str) -> Path:
    name = re.sub(r"[^\w.-]+", "-", Path(model).name) + time.strftime("-%Y%m%d-%H%M%S")
    endings = itertools.chain([""], (f"-{number}" for number in itertools.count(2)))
    return next(path for ending in endings if not (path := Path.cwd() / "runs" / (name + ending)).exists())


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


def _summarise(outcome: "TrainingResult", folder: Path, as_json: bool) -> None:
    first, last = outcome.first_step, outcome.last_step
    is_requeued = not outcome.failure and outcome.ending != "finished"
    if as_json:
        steps = {"first_step": first, "last_step": last}
        console.emit_json(
            {
                "format": 1,
                "status": "failed" if outcome.failure else "requeued" if is_requeued else "passed",
                "ending": outcome.ending,
                "resumed_from": outcome.resumed_from,
                "checkpoint": outcome.checkpoint,
                "reason": outcome.failure and outcome.failure.summary,
                "model": outcome.recipe.name,
                "route": outcome.recipe.route,
                "config": str(outcome.recipe.config),
                "folder": str(folder),
                "nodes": [node.name for node in outcome.nodes],
                "gpus_per_node": outcome.gpus_per_node,
                "logs": list(map(str, outcome.logs)),
                # JSON has no NaN.
                **{name: asdict(step) if step and step.finite else None for name, step in steps.items()},
                "seconds": outcome.seconds,
            }
        )
    if outcome.failure:
        raise outcome.failure
    if is_requeued:
        return console.say("The job is back in the queue.")
    if not (first and last):
        return console.say(
            f"This run has finished: {folder} holds its checkpoint of step {outcome.checkpoint}. "
            "Raise `steps` to train on."
        )
    known = first.loss is not None and last.loss is not None
    loss = f"; the loss went from {first.loss:.3f} to {last.loss:.3f}" if known else ""
    count = last.step - first.step + 1
    return console.say(
        f"Trained {count} step{'s' * (count > 1)} in {format_duration(outcome.seconds)}{loss}."
    )
