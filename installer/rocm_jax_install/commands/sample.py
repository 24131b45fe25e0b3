"""`sample`: a model's answer to one prompt."""

import contextlib
import math
from typing import Any

import click

from rocm_jax_install.base import console
from rocm_jax_install.base.errors import BadInput
from rocm_jax_install.commands import _options


@click.command(short_help="Print a model's answer to a prompt.")
@click.argument("model")
@click.argument("prompt")
@_options.prefix_option
@_options.step_option
@click.option("--system", metavar="TEXT", help="A system message before the prompt.")
@click.option("--raw", is_flag=True, help="Continue the text, without the chat template.")
@click.option(
    "--max-tokens", type=click.IntRange(1), default=256, show_default=True, metavar="N", help="Stop after N."
)
@click.option(
    "--temperature",
    type=click.FloatRange(0),
    default=0,
    metavar="T",
    help="Draw each token. [default: greedy]",
)
def command(model: str, prefix: str | None, step: int | None, **request: Any) -> None:
    """Print what MODEL answers to PROMPT, up to the end of its turn.

    MODEL is a run, a model's folder, or OWNER/NAME on the Hugging Face Hub. It runs on the CPU, in float32.
    """
    from rocm_jax_install.env.child_env import user_variables
    from rocm_jax_install.host.resources import available_memory_bytes
    from rocm_jax_install.training import model_source
    from rocm_jax_install.training.helper import Helper

    if math.isnan(request["temperature"]):
        raise BadInput("--temperature must be a number")
    generation = _options.generation_for_model(prefix, model)
    request |= {"source": model_source.locate(model, generation, step), "memory": available_memory_bytes()}
    with contextlib.closing(Helper(generation, "sampling", user_variables())) as helper:
        with console.step("sample", f"loading {model}"):
            piece = helper.ask(request)
        while "has_ended" not in piece:
            piece = helper.ask({})
            console.emit(console.without_control_codes(piece["text"]), end="")
    console.emit("")
    if not piece["has_ended"]:
        console.say("The model had not stopped by then. --max-tokens N gives it longer.")
