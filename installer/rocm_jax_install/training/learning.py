"""The settings with which real data is learned. AMD's configs are for measuring speed, and learn badly.

The rates and the experts' settings are those of AMD's own convergence runs: Primus, tools/convergence_test/.
"""

from collections.abc import Mapping
from typing import Any

from rocm_jax_install.base.errors import BadInput
from rocm_jax_install.training.configs import Table
from rocm_jax_install.training.layers import INHERITED, USERS, Layer, Options
from rocm_jax_install.training.paths import STARTING_WEIGHTS

# The width of Llama 3.2 1B, which AMD trains at the higher rate.
_SMALL_WIDTH = 2048
_SMALL_MODEL_RATE, _RATE = 3e-4, 1.5e-4
# Weights that have been trained lose what they know at the rates above.
TUNING_RATE = 2e-5
_SCHEDULE: Table = {
    "lr_schedule_type": "cosine",
    "warmup_steps_fraction": 0.1,
    "learning_rate_final_fraction": 0.1,
}
_EXPERT_CAPACITY, _BALANCE_WEIGHT = 1.25, 0.01


def add_defaults(options: Options, earlier: Mapping[str, Any] | None) -> None:
    """`earlier` has the options of the launch that is resumed, whose settings stay as they were."""
    known = options.within(*INHERITED)
    for source, values in (
        ("real data: small updates round away in bf16", _precision(options)),
        ("real data", _schedule(options)),
        ("real data: so that all experts learn", _experts(options)),
        ("real data", _tensorboard(options)),
        ("Primus's is a folder of C4", _hub_folder(options)),
    ):
        values = {key: value for key, value in values.items() if key in known}
        if earlier is not None:
            # A record of format 1 leaves out what was inherited.
            source, values = "as the run began", {key: earlier[key] for key in values if key in earlier}
        options.add(Layer.DEFAULT, source, values)


def _precision(options: Options) -> Table:
    """The optimiser's moments have the type of the weights, unless mu_dtype names another."""
    keys = [key for key in ("mu_dtype", "grad_dtype") if options.is_from(key, Layer.PRIMUS)]
    if not options.is_from("weight_dtype", Layer.PRESET):
        keys.append("weight_dtype")
    return dict.fromkeys(keys, "float32")


def _schedule(options: Options) -> Table:
    if options.is_from("learning_rate", Layer.DEFAULT):
        # --tiny has its own.
        return _SCHEDULE
    width = options.get("base_emb_dim")
    rate = _SMALL_MODEL_RATE if isinstance(width, int) and width <= _SMALL_WIDTH else _RATE
    return {"learning_rate": TUNING_RATE if starting_weights(options) else rate, **_SCHEDULE}


def _experts(options: Options) -> Table:
    if options.get("num_experts", 1) == 1:
        return {}
    values: Table = {}
    # Below 0, no token is dropped.
    if isinstance(capacity := options.get("capacity_factor"), int | float) and capacity > 0:
        values["capacity_factor"] = max(capacity, _EXPERT_CAPACITY)
    if not (options.get("load_balance_loss_weight") or options.get("routed_bias_update_rate")):
        values["load_balance_loss_weight"] = _BALANCE_WEIGHT
    return values


def _tensorboard(options: Options) -> Table:
    return {"enable_tensorboard": "://" not in str(options["base_output_directory"])}


def _hub_folder(options: Options) -> Table:
    is_foreign = options.is_from("hf_path", *USERS) and options.is_from("hf_data_dir", Layer.PRIMUS)
    return {"hf_data_dir": ""} if is_foreign else {}


def starting_weights(values: Mapping[str, Any]) -> str | None:
    """None if they are random."""
    return next((str(values[key]) for key in STARTING_WEIGHTS if values.get(key)), None)


def refuse_steps_past_the_schedule(values: Mapping[str, Any]) -> None:
    steps, schedule = values.get("steps"), values.get("learning_rate_schedule_steps")
    if isinstance(steps, int) and isinstance(schedule, int) and 0 <= schedule < steps:
        raise BadInput(
            f"The last {steps - schedule:,} of the {steps:,} steps would learn nothing: "
            f"the rate is 0 after learning_rate_schedule_steps={schedule}",
            hint=f"learning_rate_schedule_steps=-1 stretches it over all steps. Or set steps={schedule}.",
        )
