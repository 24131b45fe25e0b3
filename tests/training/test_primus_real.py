"""The real Primus on the cpu release. RJI_TEST_PRIMUS names a clone of it; without one, these skip."""

import json
import os
import pydoc_data.topics
import re
import subprocess
from concurrent.futures import ThreadPoolExecutor

import pytest

import cli
import judge
import users
from clusters import Lab
from judge import style
from rocm_jax_install.cluster.variables import OF_THE_STACK

CLONE = os.environ.get("RJI_TEST_PRIMUS")
pytestmark = [
    pytest.mark.skipif(not CLONE, reason="RJI_TEST_PRIMUS names no clone of Primus"),
    pytest.mark.slow,
    pytest.mark.xdist_group("cpu"),
]
OWN = {"XLA_FLAGS": "--xla_gpu_enable_triton_gemm=true", "NVTE_CK_IS_V3_ATOMIC_FP32": "1"}
# The node's own, or for hooks that build and patch software, which no launch of ours does.
NOT_SENT = r"HOSTNAME|PYTHONPATH|ROCM_HOME|PIP_CACHE_DIR|REBUILD_\w+|PATCH_TE_FLASH_ATTN|PATH_TO_BNXT\w+"


@pytest.fixture(scope="module", params=["the pin", "release/v26.6"])
def prefix(request, cpu_prefix):
    with users.open_folder() as folder:
        (folder / "own.toml").write_text(f'extends = "cpu"\nprimus.source.ref = "{request.param}"\n')
        release = "cpu" if request.param == "the pin" else folder / "own.toml"
        options = ["--mirror", f"https://github.com/AMD-AGI/Primus={CLONE}", "--no-verify"]
        cli.run("all", "primus", "--release", release, "--prefix", folder / "stack", *options)
        yield folder / "stack"
        status = ["git", "-C", folder / "stack/workspace/Primus", "status", "--porcelain", "--ignored"]
        assert subprocess.run(status, capture_output=True, check=True).stdout == b""


def assert_trained(result, folder, ranks):
    assert result["route"] == "primus"
    assert result["last_step"]["loss"] < result["first_step"]["loss"] / 2
    for rank in range(ranks):
        assert OWN.items() <= json.loads((folder / f"variables-{rank}.json").read_text())["variables"].items()


@users.needs_root
def test_two_users_train_at_once_on_one_node(prefix):
    def train_as(uid):
        folder, env = prefix.parent / f"run-{uid}", OWN | {"HOME": "/nonexistent"}
        arguments = ["llama2-7b", "--tiny", "--prefix", prefix, "--output", folder, "--json"]
        assert_trained(cli.run("train", *arguments, wrapper=users.as_user(uid), env=env).json, folder, 1)

    with ThreadPoolExecutor() as pool:
        list(pool.map(train_as, (users.ALICE, users.BOB)))


@pytest.mark.parametrize("engine", ["slurm", "ssh"])
def test_two_nodes_train_without_dpkg(prefix, engine, tmp_path):
    with Lab(tmp_path) as lab:
        (tmp_path / "bin").mkdir()
        for entry in os.scandir("/usr/bin"):
            if not entry.name.startswith(("dpkg", "apt")):
                (tmp_path / "bin" / entry.name).symlink_to(entry.path)
        where = [*lab.engines[engine], "--prefix", prefix, "--output", tmp_path / "run"]
        done = lab.run(
            "train", "llama2-7b", "--tiny", *where, f"--env=PATH={tmp_path}/bin", "--json", env=OWN
        )
    assert_trained(done.json, tmp_path / "run", 2)


def test_your_own_data_is_learned_with_float32_weights(prefix, tmp_path):
    texts = [text[:600] for text in pydoc_data.topics.topics.values()]
    for name, part in (("train", texts[:40]), ("eval", texts[40:43])):
        (tmp_path / f"{name}.jsonl").write_text("".join(json.dumps({"text": text}) + "\n" for text in part))
    words = ["--data=train.jsonl", "--eval-data=eval.jsonl", "--tokenizer=tokenizer.llama2", "steps=7"]
    words += ["--prefix", prefix, "--output=run", "--json"]
    token = "a-token-of-no-known-shape"
    done = cli.run("train", "llama2-7b", "--tiny", *words, cwd=tmp_path, env={"HF_TOKEN": token})
    assert (done.json["route"], done.json["checkpoint"]) == ("primus", 6) and "warning" not in done.stderr
    assert len(re.findall(r"^step +\d of 7 .* rate ", done.stderr, re.M)) == 7
    before, after = re.search(r"was (\S+) before training, and is (\S+)\. ", done.stderr).groups()
    assert float(after) < float(before)

    run = tmp_path / "run"
    assert "Config param weight_dtype: float32" in (run / "rank-0.log").read_text()
    replaced = r"weight_dtype=bfloat16 +# Primus\'s pre_trainer.yaml; replaced \(real data"
    assert re.search(replaced, (run / "launch.txt").read_text())
    assert list(run.glob("output/*/tensorboard/events.out.tfevents.*"))
    assert not [path for path in run.rglob("*") if path.is_file() and token.encode() in path.read_bytes()]


@pytest.fixture
def small_llama(prefix):
    """Gives llama2-7b the shape of a tiny model, so that AMD's settings apply to that."""
    preset = next(prefix.glob("venv/lib/*/site-packages/maxtext/configs/models/llama2-7b.yml"))
    kept = preset.rename(preset.with_suffix(".kept"))
    shape = {"base_emb_dim": 32, "base_mlp_dim": 40, "base_num_decoder_layers": 3, "vocab_size": 264}
    shape |= {"base_num_query_heads": 4, "base_num_kv_heads": 2, "head_dim": 24, "decoder_block": "llama2"}
    preset.write_text(json.dumps(shape))
    yield
    kept.rename(preset)


def test_lora_with_accumulation_over_ssh_gives_transformers_loss(prefix, small_llama, tiny_models, tmp_path):
    style.write(tmp_path, 24)
    words = ["--data", tmp_path / "chat.jsonl", "--eval-data", tmp_path / "held.jsonl", "--lora=4"]
    words += ["max_target_length=320", "steps=3", "learning_rate=0.01", "gradient_accumulation_steps=2"]
    words += ["--from", tiny_models / "llama-3.1", "--prefix", prefix, "--output", tmp_path / "run"]
    with Lab(tmp_path) as lab:
        done = lab.run("train", *words, *lab.engines["ssh"], "--json")
    assert done.json["route"] == "primus"
    before, after = map(float, re.search(r"was (\S+) before training, and is (\S+)\. ", done.stderr).groups())
    cli.run("export", tmp_path / "run", tmp_path / "model")
    models = (tiny_models / "llama-3.1", tmp_path / "model")
    found = judge.ask(*(("loss", each, tmp_path / "held.jsonl") for each in models))
    assert [each["loss"] for each in found] == pytest.approx([before, after], abs=2e-3) and after < before


def test_a_bench_on_two_nodes_takes_one_allocation(prefix, tmp_path):
    with Lab(tmp_path) as lab:
        arguments = ["--model=mixtral-8x7b", "--tiny", "--no-smoke", "--nodes=2", "--out", tmp_path / "out"]
        assert lab.run("bench", *arguments, "--prefix", prefix, "--json").json["verdict"] == "PASS"
        assert len({job for job, *_ in lab.take_grants()}) == 1
    assert "primus-cli" in next((tmp_path / "out/runs").glob("*/launch.txt")).read_text()


def test_every_variable_that_its_hooks_read_is_sent_over_ssh(prefix):
    helpers = prefix / "workspace/Primus/runner/helpers"
    scripts = [*helpers.glob("envs/*.sh"), *helpers.glob("hooks/*.sh")]
    read = {
        name for path in scripts for name in re.findall(r"^[^#\n]*\$\{([A-Z]\w+):-", path.read_text(), re.M)
    }
    assert "USING_AINIC" in read
    assert not {name for name in read if not (name.startswith(OF_THE_STACK) or re.fullmatch(NOT_SENT, name))}
