"""Real data gets settings for learning, and no option or step is accepted that would have no effect."""

import re

import pytest

import cli
from rocm_jax_install.training import learning
from rocm_jax_install.training.layers import Layer, Options

pytestmark = pytest.mark.xdist_group("cpu")
REAL = ("dataset_type=hf", "hf_path=owner/name")


def dry_run(prefix, *arguments, **options):
    done = cli.run("train", *arguments, "--dry-run", "--no-validate", "--prefix", prefix, **options)
    done.options = dict(re.findall(r"^  ([a-z][\w.]*)=(.*?) +# ", done.stdout, re.M))
    return done


def test_the_first_lines_say_what_will_be_learned(cpu_prefix):
    words = ["steps=1000", "gradient_accumulation_steps=2", "--gpus-per-node=4"]
    assert dry_run(cpu_prefix, "llama3.1-8b", *REAL, *words).stdout.splitlines()[2:6] == [
        "Weights: random at the start; about 8.0 billion parameters",
        "Precision: float32 weights and moments; computed in bfloat16",
        "Steps: 1,000, each of 65,536 tokens (8 × 8,192)",
        "Learning rate: 1.50e-04 after 100 steps of warm-up, then cosine to 1.50e-05 at step 999",
    ]


@pytest.mark.parametrize(("model", "published"), [("mixtral-8x7b", 46.7), ("deepseek2-16b", 15.7)])
def test_experts_are_counted_and_are_balanced_only_on_real_data(cpu_prefix, model, published):
    real, synthetic = dry_run(cpu_prefix, model, *REAL), dry_run(cpu_prefix, model).options
    assert f"about {published} billion parameters" in real.stdout
    assert (real.options["capacity_factor"], real.options["load_balance_loss_weight"]) == ("1.25", "0.01")
    assert synthetic["capacity_factor"] == "1.0"
    assert not {"learning_rate", "load_balance_loss_weight", "weight_dtype"} & synthetic.keys()


def test_trained_weights_get_a_lower_rate_and_the_users_choices_win(cpu_prefix, tmp_path):
    own = [f"load_parameters_path={tmp_path}", "capacity_factor=-1", "weight_dtype=bfloat16"]
    done = dry_run(cpu_prefix, "mixtral-8x7b", *REAL, *own)
    assert f"Weights: from {tmp_path};" in done.stdout and "Learning rate: 2.00e-05 after" in done.stdout
    assert "Precision: bfloat16 weights" in done.stdout and done.options["capacity_factor"] == "-1"


AMDS = {
    "weight_dtype": "bfloat16",
    "learning_rate": 3e-5,
    "capacity_factor": 1,
    "load_balance_loss_weight": 0,
}


@pytest.mark.parametrize(
    ("earlier", "wanted"),
    [
        (None, ["float32", 1.5e-4, 1.25, 0.01]),
        ({}, list(AMDS.values())),
        (AMDS | {"learning_rate": 7e-4}, ["bfloat16", 7e-4, 1, 0]),
    ],
    ids=["new", "format 1", "format 2"],
)
def test_a_run_keeps_the_settings_that_it_began_with(earlier, wanted):
    options = Options()
    options.add(Layer.PRIMUS, "Primus", AMDS | {"num_experts": 8, "base_output_directory": "output"})
    learning.add_defaults(options, earlier)
    assert [options[key] for key in AMDS] == wanted


def test_steps_past_the_schedule_are_refused_also_when_they_are_added_later(run):
    run("--restarts=1", "steps=4", "learning_rate_schedule_steps=4")
    refused = run.again("steps=30", expect=2).stderr
    assert "The last 26 of the 30 steps would learn nothing" in refused and run.saved == 3
    run.again("steps=30", re.search(r"hint: (\S+)", refused)[1])
    assert run.saved == 29


@pytest.mark.parametrize(
    ("option", "words"),
    [
        ("lora.enable_lora=true", "has no LoRA"),
        ("distill_alpha_end=0.1", "never reads it"),
        ("decode_sampling_top_k=5", "never reads it"),
        ("hf_lora_adapter_path=owner/adapter", "never reads it"),
        ("use_vertex_tensorboard=true", "needs Google Cloud"),
    ],
)
def test_an_option_that_would_be_ignored_is_refused(cpu_prefix, option, words):
    refused = dry_run(cpu_prefix, "llama2-7b", option, expect=2).stderr
    assert f"{option.partition('=')[0]} would be ignored" in refused and words in refused


def test_a_config_may_serve_other_programs_but_not_ask_for_another_method(cpu_prefix, tmp_path):
    config = tmp_path / "own.yml"
    config.write_text("base_config: base.yml\ndecode_sampling_top_k: 5\njax_cache_dir: x\nhead_dim: 8\n")
    ignored = re.findall(r"^(\w+) is ignored", dry_run(cpu_prefix, config).stdout, re.M)
    assert ignored == ["decode_sampling_top_k"]
    config.write_text("base_config: base.yml\nlora:\n  enable_lora: true\n")
    assert f"Leave it out of {config}" in dry_run(cpu_prefix, config, expect=2).stderr


def test_lora_is_let_through_where_the_trainer_has_it(newest_prefix):
    dry_run(newest_prefix, "llama2-7b", "lora.enable_lora=true", "lora.lora_rank=8")
    assert "enable_lora is off" in dry_run(newest_prefix, "llama2-7b", "lora.lora_rank=8", expect=2).stderr
