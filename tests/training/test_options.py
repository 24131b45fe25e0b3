"""What `train` makes of configs and options, and what it refuses, by the real MaxText's own validation."""

import json
import re

import pytest

import cli

pytestmark = pytest.mark.xdist_group("cpu")


@pytest.fixture
def train(cpu_prefix, tmp_path):
    """Writes the given files first. The result's `options` has each option's value and source."""

    def train(*arguments, env=None, expect=0, **texts):
        for name, text in texts.items():
            (tmp_path / f"{name}.yml").write_text(text)
        done = cli.run("train", *arguments, "--prefix", cpu_prefix, cwd=tmp_path, env=env, expect=expect)
        rows = re.findall(r"^  ([a-z]\w*)=(.*?) +# (.*)$", done.stdout, re.M)
        done.options = {key: (value, source) for key, value, source in rows}
        return done

    return train


def test_an_inherited_model_and_data_set_are_kept_and_named(train, tmp_path):
    (tmp_path / "rows.jsonl").write_text('{"text": "a"}\n')
    parent = "base_config: base.yml\nmodel_name: &m mixtral-8x7b\ndataset_type: hf\nhf_path: json\n"
    child = "base_config: parent.yml\nhf_train_files: rows.jsonl\n"
    done = train("child.yml", "--tiny", "--dry-run", parent=parent, child=child)
    assert done.stdout.startswith("Model: mixtral-8x7b, ")
    assert f"\nData: hf hf_path=json hf_train_files={tmp_path}/rows.jsonl\n" in done.stdout
    assert done.options["dataset_type"] == ("hf", f"{tmp_path}/parent.yml")


def test_the_users_file_beats_our_defaults_and_what_it_loses_is_said(train, tmp_path):
    own = "base_config: base.yml\nrun_name: mine\nbase_output_directory: out\nenable_tensorboard: true\n"
    own += "steps: 77\nmax_target_length: 4096\nhardware: tpu\n"
    done = train("own.yml", "--tiny", "--dry-run", own=own, env={"M_LEARNING_RATE": "0.5"})
    values = {key: value for key, (value, _) in done.options.items()}
    wanted = {"run_name": "mine", "enable_tensorboard": "true", "steps": "77", "learning_rate": "0.5"}
    assert wanted.items() <= values.items()
    assert f"in {tmp_path}/out/mine/checkpoints\n" in done.stdout
    assert "Replaced because of --tiny: max_target_length: 4096 (own.yml)." in done.stdout
    assert "hardware: tpu (own.yml)" in done.stdout


def test_base_config_goes_with_a_models_name(train, tmp_path):
    parent = "base_config: base.yml\nsteps: 7\n"
    done = train("llama2-7b", "base_config=parent.yml", "--dry-run", parent=parent)
    assert done.options["steps"] == ("7", f"{tmp_path}/parent.yml")
    assert f"{tmp_path}/parent.yml OPTIONS" in done.stdout


@pytest.mark.parametrize(
    ("arguments", "words"),
    [
        (["broken.yml"], "broken.yml, line 2: not valid YAML"),
        (["llama2-7b", "base_config=absent.yml"], "There is no MaxText config absent.yml"),
        (["broken.yml", "base_config=base.yml"], "does not go with the config"),
        (["llama2-7b", "stepz=3"], "MaxText has no option `stepz`\nhint: Did you mean `steps`?"),
        (["llama2-7b", "steps=many"], "steps: Input should be a valid integer"),
        (["llama2-7b", "steps=0"], "You must set steps"),
        (["llama2-7b", "--nodes=2", "--gpus-per-node=4", "ici_tensor_parallelism=3"], "cannot make 8"),
        (["llama2-7b", "--gpus-per-node=4", "per_device_batch_size=1.5"], "The batch does not divide"),
        (["llama2-7b", "load_parameters_path=/absent/items"], "there is no /absent/items"),
        (["llama2-7b", "dataset_type=hf", "hf_path=json", "hf_train_files=no/*.jsonl"], "there is no "),
        (["llama2-7b", "dataset_type=tfds", "tokenizer_path=./absent"], "There is no tokenizer"),
        (
            ["llama2-7b", "--tokenizer=tokenizer_llama3.tiktoken"],
            "128,256 ids, and vocab_size is only 32,000",
        ),
        (["llama2-7b", "--data=broken.yml"], "--data needs a tokenizer"),
        (["llama2-7b", "--data=x.txt", "dataset_type=hf"], "--data sets dataset_type itself"),
    ],
)
def test_mistakes_are_refused_before_anything_starts(train, tmp_path, arguments, words):
    assert words in train(*arguments, expect=2, broken="steps: 1\nmodel_name: [unclosed\n").stderr
    assert [path.name for path in tmp_path.iterdir()] == ["broken.yml"]


def test_dry_run_refuses_as_the_run_would(train):
    assert "no option `stepz`" in train("llama2-7b", "stepz=3", "--dry-run", expect=2).stderr


def test_a_model_or_checkpoints_that_cannot_fit_give_warnings(train):
    kept = ["enable_checkpointing=true", "steps=1000000", "checkpoint_period=1"]
    text = train("llama3.1-405b", *kept, "--dry-run").stdout
    # 405.85 billion parameters of four bytes, and two moments.
    assert "Warning: The weights and the optimiser alone need about 4.9 TB" in text
    assert "checkpoints of about 4.9 TB each will not fit" in text


def test_on_gpus_the_mesh_is_per_node_and_the_weights_must_fit(cpu_prefix, tmp_path):
    """The cpu release's MaxText, in a prefix whose record says ROCm."""
    generation = tmp_path / "generations/1"
    generation.mkdir(parents=True)
    for name in ("venv", "env.sh"):
        (generation / name).symlink_to((cpu_prefix / name).resolve())
    record = json.loads((cpu_prefix / "installed.json").read_text())
    (generation / "installed.json").write_text(json.dumps({**record, "platform": "rocm", "arch": ["gfx942"]}))
    (tmp_path / "current").symlink_to(generation)
    words = ["train", "llama3.1-405b", "--prefix", tmp_path, "--nodes=4", "--gpus-per-node=8", "--dry-run"]
    assert "about 608.8 GB on each GPU" in cli.run(*words).stdout
    sharded = cli.run(*words, "dcn_fsdp_parallelism=-1", "dcn_data_parallelism=1").stdout
    assert re.findall("Warning: (.*?):", sharded) == ["The step's memory was not checked"]
    assert "alone need" not in sharded
    refusal = cli.run(*words, "ici_fsdp_parallelism=32", expect=2).stderr
    assert "cannot make 8, the number of devices of each node" in refusal


def test_batch_script_fixes_the_folder_and_may_be_requeued(train, tmp_path):
    script = train("llama2-7b", "--nodes=2", "--restarts=3", "--sbatch", "--no-validate").stdout
    assert re.search(rf" --output={tmp_path}/runs/llama2-7b-\d+-\d+ ", script)
    assert "#SBATCH --requeue\n#SBATCH --open-mode=append\n" in script


def test_bench_refuses_before_it_queues(cpu_prefix, tmp_path):
    words = ["--model", "llama2-7b", "--tiny", "--nodes", 2, "stepz=3", "--prefix", cpu_prefix]
    assert "no option `stepz`" in cli.run("bench", *words, cwd=tmp_path, expect=2).stderr
