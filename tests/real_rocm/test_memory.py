"""`train` compiles MaxText's real step with the real plugin, for GPUs that are not there."""

import json
import math
import os
import re

import pytest

from clusters import with_gpus
from real_rocm import like_amds

pytestmark = pytest.mark.xdist_group("real-rocm")
FRACTION = "XLA_PYTHON_CLIENT_MEM_FRACTION"
# What matters of Primus's MI300X/llama3.3_70B-pretrain.yaml, for where there is no clone of Primus.
AMDS_SETTINGS = ["weight_dtype=bfloat16", "remat_policy=full", "logits_dot_in_fp32=false", "shardy=true"]
# Its logits are most of its memory: about 2 GiB for each sequence.
SMALL_MODEL = """\
base_config: base.yml
base_emb_dim: 64
base_mlp_dim: 128
base_num_query_heads: 2
base_num_kv_heads: 2
base_num_decoder_layers: 1
max_target_length: 8192
attention: cudnn_flash_te
max_segments_per_seq: 32
sharding_tolerance: 0.9
"""


@pytest.fixture
def train(rocm_machine, rocm_prefix, tmp_path):
    prefix = like_amds.make_prefix(tmp_path / "stack", rocm_prefix, os.environ.get("RJI_TEST_PRIMUS"))

    def train(*arguments, **options):
        return rocm_machine.run("train", *arguments, "--prefix", prefix, cwd=rocm_machine.home, **options)

    return train


def figures(text):
    found = re.search(r"Memory: ([\d.]+) GiB on each of (.*?), of the ([\d.]+) that JAX may use", text)
    return float(found[1]), found[2], float(found[3])


def test_llama_70b_fits_mi300x_at_amds_batch_of_7_and_not_at_8(train, rocm_machine):
    words, env = ["llama3.3-70b", "--gpus-per-node=8"], {"ROCM_JAX_GPU": "mi300x"}
    if not os.environ.get("RJI_TEST_PRIMUS"):
        words, env = words + AMDS_SETTINGS, env | {FRACTION: ".97"}
    near = train(*words, "per_device_batch_size=8", "--dry-run", env=env)
    total, gpus, allowed = figures(near.stdout)
    assert (gpus, allowed) == ("8 × MI300X", 186.2) and allowed < total < 1.05 * allowed
    assert "may run out of memory. The largest batch that fits is per_device_batch_size=7" in near.stdout
    assert "no GPU has confirmed" in near.stdout

    # Neither the steps nor the fraction change the step, so this compiles nothing.
    refused = train(*words, "per_device_batch_size=8", "steps=999", env=env | {FRACTION: ".93"}, expect=2)
    assert "JAX may use 178.6" in refused.stderr and "compiling" not in refused.stderr
    assert "per_device_batch_size=7" in refused.stderr and "--no-validate" in refused.stderr
    assert not (rocm_machine.home / "runs").exists()


def test_real_data_gets_the_largest_batch_for_the_real_gpus_and_the_run_records_it(train, rocm_machine):
    home, gpus = rocm_machine.home, with_gpus(rocm_machine.folder, "MI325X", count=2)
    (home / "small.yml").write_text(SMALL_MODEL)
    (home / "a.txt").write_text("Some words to learn. " * 100)
    words = ["small.yml", "--data=a.txt", "--tokenizer=tokenizer.llama2", "--output=run", "steps=20"]
    # The ranks then find no device.
    said = train(*words, wrapper=gpus, env={FRACTION: ".03"}, expect=1).stderr
    total, where, allowed = figures(said)
    batch = int(re.search(r"Batch: (\d+) for each GPU, as 12 would need", said)[1])
    assert (where, allowed) == ("2 × MI325X", 7.7) and total <= allowed < total * (batch + 1) / batch
    assert len(set(re.findall(r"at a batch of (\d+)", said))) <= 3
    assert json.loads((home / "run/run.json").read_text())["options"]["per_device_batch_size"] == batch
    (attempt,) = json.loads((home / "run/attempts.json").read_text())["attempts"]
    assert (attempt["predicted_gib"], attempt["allowed_gib"]) == (total, allowed)


def test_a_kernel_for_tpus_is_refused_only_where_the_gpus_are_known(train):
    words = ["mixtral-8x7b", "--direct", "--tiny", "megablox=true", "sparse_matmul=true", "--dry-run"]
    words += ["--gpus-per-node=8", "max_target_length=1024", "base_emb_dim=1024"]
    words += ["base_mlp_dim=1024", "base_moe_mlp_dim=1024"]
    said = train(*words, env={"ROCM_JAX_GPU": "MI325X"}, expect=2).stderr
    assert "does not compile for 8 × MI325X" in said and "megablox=false" in said

    unknown = train(*words)
    assert "Warning: The training step does not compile" in unknown.stdout
    assert "Assumed: MI325X, the largest gfx942 GPU" in unknown.stdout and "compiling" not in unknown.stderr


def write_hollow_70b(folder):
    """Llama 2 70B, whose weights are a hole in their file."""
    width, inner, layers, vocabulary = 8192, 28672, 80, 32000
    config = {
        "model_type": "llama",
        "hidden_size": width,
        "intermediate_size": inner,
        "vocab_size": vocabulary,
    }
    config |= {"num_hidden_layers": layers, "num_attention_heads": 64, "num_key_value_heads": 8}
    layer = {"input_layernorm": [width], "post_attention_layernorm": [width], "mlp.down_proj": [width, inner]}
    layer |= {f"mlp.{name}_proj": [inner, width] for name in ("gate", "up")}
    layer |= {f"self_attn.{name}_proj": [width if name in "qo" else width // 8, width] for name in "qkvo"}
    shapes = {
        "model.embed_tokens": [vocabulary, width],
        "lm_head": [vocabulary, width],
        "model.norm": [width],
    }
    shapes |= {f"model.layers.{at}.{name}": shape for at in range(layers) for name, shape in layer.items()}
    header, end = {}, 0
    for name, shape in shapes.items():
        start, end = end, end + 2 * math.prod(shape)
        header[f"{name}.weight"] = {"dtype": "BF16", "shape": shape, "data_offsets": [start, end]}
    folder.mkdir()
    (folder / "config.json").write_text(json.dumps(config))
    text = json.dumps(header).encode()
    with (folder / "model.safetensors").open("wb") as file:
        file.write(len(text).to_bytes(8, "little") + text)
        file.truncate(file.tell() + end)


def test_lora_on_a_published_70b_counts_no_optimiser_state_for_the_frozen_weights(train, rocm_machine):
    model = rocm_machine.home / "llama"
    write_hollow_70b(model)
    words = ["--from", model, "--lora=16", "--lora-dropout=0.1", "--lora-targets=q_proj,k_proj,v_proj,o_proj"]
    words += ["max_target_length=8192", "per_device_batch_size=1", "--gpus-per-node=8", "--dry-run"]
    shown = train(*words, env={"ROCM_JAX_GPU": "mi300x"}).stdout
    # The bf16 weights take 16 GiB of each GPU. In float32 with Adam's moments, they would take 96.
    assert 16 < figures(shown)[0] < 96
