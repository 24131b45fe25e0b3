"""`export`: a run's model as a folder that transformers loads."""

import click

from rocm_jax_install.base import console
from rocm_jax_install.base.errors import BadInput
from rocm_jax_install.base.text import format_size
from rocm_jax_install.commands import _options


@click.command(short_help="Write a run's model as a folder for transformers.")
@click.argument("run", type=click.Path())
@click.argument("folder", metavar="DIR", type=click.Path())
@_options.prefix_option
@_options.step_option
@click.option(
    "--dtype",
    type=click.Choice(["float32", "bfloat16", "float16"]),
    help="Round the weights to this type. [default: the one that was trained]",
)
@click.option("--adapter", is_flag=True, help="Write only the LoRA adapter, for PEFT, and merge nothing.")
def command(
    run: str, folder: str, prefix: str | None, step: int | None, dtype: str | None, adapter: bool
) -> None:
    """Write the model of RUN into DIR, with its tokenizer, chat template and generation settings.

    DIR must be new or empty.
    """
    from rocm_jax_install.env.child_env import user_variables
    from rocm_jax_install.runs.folder import RunFolder
    from rocm_jax_install.training import export, model_source

    if not RunFolder(_options.absolute(run)).record():
        raise BadInput(f"{run} is no run", hint="Name the --output of `train`.")
    generation, place = _options.generation_for_model(prefix, run), _options.absolute(folder)
    source = model_source.locate(run, generation, step)
    if adapter and not source["lora"]:
        raise BadInput(f"{run} was trained without --lora, so it has no adapter")
    dtype = dtype or source["dtype"]
    export.write(generation, user_variables(), source, place, dtype, adapter)
    if not source["tokenizer"]:
        console.warn(f"{run} was trained without a tokenizer, so {place} has none.")
    what = "adapter" if adapter else "model, with its adapter merged," if source["lora"] else "model"
    size = format_size(sum(path.stat().st_size for path in place.iterdir()))
    console.say(f"Wrote the {what} of step {source['step']} in {dtype} to {place} ({size}).")
