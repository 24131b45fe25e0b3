"""Each family's tiny model gives transformers' logits in MaxText, and none does with a rule broken."""

import pytest

import judge
from rocm_jax_install.training.base_model import TOLERANCE

pytestmark = [pytest.mark.slow, pytest.mark.xdist_group("conversion")]
# MaxText rounds a tied head to bfloat16, and this model's is float32.
ROUNDED = {"qwen3": 2e-2}


def assert_converted(found):
    for name, errors in found.items():
        limit = ROUNDED.get(name, 1e-3)
        assert (name, errors["maxtext"] < limit, errors["reference"] < 1e-3) == (name, True, True), errors
        assert len(errors["broken"]) >= 30 and errors["round trip"] == []
        assert [(name, fault) for fault, error in errors["broken"].items() if error < 2 * limit] == []


def test_every_family_gives_transformers_logits_and_needs_every_rule(cpu_python, tiny_models):
    names = sorted(path.stem for path in tiny_models.glob("*.npz"))
    assert len(names) == 9
    assert_converted(judge.run(cpu_python, "conversions.py", tiny_models, *names))


def test_so_it_is_on_the_newest_maxtext(newest_prefix, tiny_models):
    names = ("llama-3.2", "mixtral", "qwen3-moe", "deepseek-v2-lite")
    assert_converted(judge.run(newest_prefix / "venv/bin/python", "conversions.py", tiny_models, *names))


def test_the_proof_sees_the_mistakes_that_a_loss_misses(cpu_python, tiny_models):
    errors = judge.run(cpu_python, "mistakes.py", tiny_models / "llama-3.2")
    assert errors.pop("right") < TOLERANCE / 5
    assert len(errors) == 5 and min(errors.values()) > 5 * TOLERANCE, errors
