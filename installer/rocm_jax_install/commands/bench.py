"""`bench`: accept an installation by its numbers."""

import os
import re
from pathlib import Path
from typing import TYPE_CHECKING, Any

import click

from rocm_jax_install.base import console
from rocm_jax_install.base.errors import BadInput
from rocm_jax_install.commands import _nodes, _options
from rocm_jax_install.commands._results import PATH, conclude, result_options

if TYPE_CHECKING:
    from rocm_jax_install.bench.plan import Plan
    from rocm_jax_install.report.thresholds import Thresholds


@click.command("bench", short_help="Run training benchmarks, and judge them by thresholds.")
@click.argument("words", nargs=-1, metavar="[CONFIG] [KEY=VALUE]...")
@_options.prefix_option
@click.option(
    "--model", metavar="MODEL", help="In place of CONFIG: a name from `train --list`, or a MAD tag."
)
@click.option(
    "--sweep",
    metavar="NAME",
    multiple=True,
    help="A sweep such as BS=4,PRECISION=FP8,SL=8192. With CONFIG it picks one of its sweeps. Repeatable.",
)
@click.option(
    "--smoke/--no-smoke", default=None, help="Start with a short run that gates the rest. [default: yes]"
)
@click.option(
    "--checkpoint/--no-checkpoint",
    default=None,
    help="Test saving and resuming a checkpoint. [default: as CONFIG says, else no]",
)
@click.option("--tiny", is_flag=True, help="Shrink the model, to rehearse the bench anywhere.")
@click.option("--direct", is_flag=True, help="With --model: go straight to MaxText, without Primus.")
@_nodes.node_options
@_nodes.node_local_option
@_nodes.hang_option
@click.option(
    "--out",
    metavar="DIR",
    type=PATH,
    help="The bench's folder. [default: bench-MODEL-TIME, in CONFIG's log_dir or here]",
)
@click.option(
    "--resume", is_flag=True, help="Keep the finished runs of the bench in --out, or of the latest."
)
@click.option("--dry-run", is_flag=True, help="List the sweeps and their commands.")
@_nodes.sbatch_option
@result_options
def command(words: tuple[str, ...], **options: Any) -> int:
    """Run the sweeps of a CVS jaxmaxtext CONFIG, or of --model, and report on them. Exits with 1 on any FAIL.

    Each KEY=VALUE is an option of MaxText, for every run.

    \b
      rocm-jax-install bench mi300x_jaxmaxtext_llama-3.3-70b_single.json
      rocm-jax-install bench distributed.json --hosts cluster.json
      rocm-jax-install bench --model llama3.1-8b --sweep BS=4,PRECISION=FP8,SL=8192
    """
    from rocm_jax_install.bench import cvs_config, folder
    from rocm_jax_install.bench import plan as plans
    from rocm_jax_install.bench.life_cycle import Bench
    from rocm_jax_install.bench.trainer import Trainer
    from rocm_jax_install.env.child_env import user_variables
    from rocm_jax_install.report.outputs import Outputs
    from rocm_jax_install.runs import lock
    from rocm_jax_install.training import launch, validation

    config, overrides = _split(words, options["model"])
    prefix, nodes = _options.find_prefix(options["prefix"]), _nodes.chosen_nodes(options)
    generation, environ, out = prefix.require_active(), user_variables(), options["out"]
    _options.mark_in_use(generation)
    nodes = _nodes.for_generation(nodes, generation)
    flags = {name: options[name] for name in ("tiny", "direct", "smoke", "checkpoint", "hang_timeout")}
    request = plans.Request(config, options["model"], options["sweep"], overrides, nodes, **flags)
    plan = plans.make(request, generation, environ)
    limits = cvs_config.choose_thresholds(
        options["thresholds"], plan.suite, recording=bool(options["record"])
    )
    if limits:
        limits.require([each.name for each in plan.sweeps])
    perf_csv = options["perf_csv"] or (out and out / "perf.csv")
    wanted = Outputs(perf_csv, options["against"], options["record"], options["margin"])
    for note in plan.notes:
        console.say(note)
    # Describing a training also checks it, so whatever `train` would refuse is refused before the first run.
    unused = plan.log_dir / f"{folder.name_for(plan.suite.model)}-TIME"
    shown = unused if options["resume"] else out or unused
    launches = {
        each.name: launch.describe(
            generation, each.within(shown), plan.nodes, environ, is_shown=options["dry_run"]
        )
        for each in plan.launches
    }
    # The compiler would hold a gigabyte of the login node for as long as the job is queued.
    validation.close()
    if options["sbatch"]:
        console.emit(_nodes.batch_script(plan.nodes, prefix.path, options, list(words)))
        return 0
    if options["dry_run"]:
        _show(plan, limits, launches, options["as_json"])
        return 0
    plans.refuse_gpu_job_on_cpu(plan, generation)
    choose_folder = folder.to_resume if options["resume"] else folder.create
    out = choose_folder(out, plan.log_dir, plan.suite.model)
    with lock.held(out / ".lock"):
        result = Bench(Trainer(plan, generation, environ, out), limits, wanted).run()
    return conclude(result, out, wanted, options["as_json"])


def _split(words: tuple[str, ...], model: str | None) -> tuple[Path | None, dict[str, str]]:
    settings = [word for word in words if re.match(r"[A-Za-z_][\w.]*=", word) and not os.path.isfile(word)]
    paths = [word for word in words if word not in settings]
    for word in settings:
        if re.match(r"(BS|PRECISION|SL)=", word, re.IGNORECASE):
            raise BadInput(f"`{word}` is a sweep, not an option of MaxText", hint=f"Write --sweep {word}.")
    if len(paths) + (model is not None) != 1:
        raise BadInput(
            "Name one CVS config, or a model with --model" + (f"; found {', '.join(paths)}" if paths else ""),
            hint="A cluster file goes after --hosts, and a thresholds file after --thresholds.",
        )
    if paths and not os.path.exists(paths[0]) and not paths[0].endswith(".json"):
        raise BadInput(f"There is no config {paths[0]}", hint=f"For a model, write --model {paths[0]}.")
    return Path(paths[0]) if paths else None, dict(word.partition("=")[::2] for word in settings)


def _show(plan: "Plan", limits: "Thresholds | None", launches: dict[str, str], as_json: bool) -> None:
    stages, swept = plan.stages, [launch.name for launch in plan.sweeps]
    if as_json:
        thresholds = limits and str(limits.path)
        console.emit_json(
            {"format": 1, "stages": stages, "sweeps": swept, "thresholds": thresholds, "launches": launches}
        )
        return
    console.emit(
        console.plain(f"Stages: {'; '.join(stages)}\nThresholds: {limits.label if limits else 'none'}")
    )
    heading = "\n\nVariables:"
    for name, text in launches.items():
        console.emit(console.plain(f"\n== {name}\n{text.partition(heading)[0]}"))
    console.emit(console.plain(f"\n== Variables, as in {swept[0]}{launches[swept[0]].partition(heading)[2]}"))
