"""GPUs without fp8, and installs without TransformerEngine."""

import re

import pytest

import cli
from clusters import with_gpus

pytestmark = [pytest.mark.slow, pytest.mark.xdist_group("restarts")]


@pytest.fixture
def plan(stack, tmp_path):
    def plan(*arguments, gpu="MI300X", command="train", **options):
        words = [command, *arguments, "--prefix", stack.prefix, "--dry-run"]
        return cli.run(*words, wrapper=with_gpus(tmp_path, gpu), cwd=tmp_path, **options)

    return plan


@pytest.mark.parametrize(
    "arguments", [["--precision=fp8"], ["quantization=nanoo_fp8"], ["base_config=own.yml"]]
)
def test_fp8_is_refused_on_gfx90a(plan, tmp_path, arguments):
    (tmp_path / "own.yml").write_text("base_config: base.yml\nquantization: fp8\n")
    assert "no fp8 on gfx90a" in plan("llama2-7b", *arguments, gpu="MI250X", expect=2).stderr


def test_bench_refuses_it_too(plan):
    done = plan("--model=llama2-7b", "--sweep=PRECISION=FP8", gpu="MI250X", command="bench", expect=2)
    assert "no fp8 on gfx90a" in done.stderr


def test_gfx90a_trains_in_bf16_without_the_batches_of_larger_gpus(run, tmp_path):
    run.through_primus()
    done = run("--precision=bf16", "steps=2", wrapper=with_gpus(tmp_path, "MI250X"))
    assert "Primus has no config for this model and GPU" in done.stderr
    assert (run.options["attention"], run.options["per_device_batch_size"]) == ("dot_product", 1)


@pytest.mark.parametrize("model", ["llama2-7b", "mixtral-8x7b", "own.yml"])
def test_without_transformer_engine_attention_is_plain(plan, tmp_path, model):
    (tmp_path / "own.yml").write_text("base_config: base.yml\nattention: ''\n")
    text = plan(model).stdout
    assert re.search(r"^  attention=dot_product +# there is no TransformerEngine$", text, re.M)
    assert "\nAttention: dot_product" in text


def test_its_attention_is_refused_without_it(plan):
    assert "Run the `te` stage" in plan("llama2-7b", "attention=cudnn_flash_te", expect=2).stderr
