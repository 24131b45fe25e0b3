"""MaxText's step and evaluation lines, in every format that it has had."""

import math

import pytest

from rocm_jax_install.logs.steps import Evaluation, Step, parse_evaluation, parse_metrics_record, parse_step

FIGURES = "completed step: 7, seconds: 1.500, TFLOP/s/device: 400.250, Tokens/s/device: 9000.125"
FULL = Step(7, 1.5, 2.5, 400.25, 9000.125)


@pytest.mark.parametrize(
    ("line", "expected"),
    [
        ("completed step: 7, seconds: 1.500, TFLOP/s: 400.250, loss: 2.500", Step(7, 1.5, 2.5, 400.25)),
        ("completed step: 7, seconds: 1.5, TFLOP/s/device: 400.25, loss: 2.5", Step(7, 1.5, 2.5, 400.25)),
        (f"{FIGURES}, loss: 2.500", FULL),
        (f"{FIGURES}, total_weights: 256, loss: 2.500, lm_loss: 9.000, moe_lb_loss: 0.100", FULL),
        (f"I0706 16:50:26.230209 1401 metric_logger.py:214] {FIGURES}, loss: 2.500", FULL),
        (f"3: [\x1b[36mrank-3/8\x1b[0m]\x1b[1m[INFO]  \x1b[0m\x1b[1m{FIGURES}, loss: 2.500\x1b[0m", FULL),
        (f"{FIGURES}, loss: 2.500completed step: 8, seconds: 9.000, loss: 1.000", FULL),
        ("[Rampup Batch Size Phase], completed step: 7, seconds: 1.500, loss: 2.500", Step(7, 1.5, 2.5)),
        (
            "completed profiler activation/deactivation step: 7, total_weights: 2, loss: 2.5",
            Step(7, loss=2.5),
        ),
        ("Completed eval step: 7, seconds: 1.500, running loss=2.500", None),
        ("Config param target_eval_loss: 0.0", None),
        ("completed step: 7, seco", None),
    ],
)
def test_step_lines(line, expected):
    assert parse_step(line) == expected


def test_nan_and_inf_are_kept():
    step = parse_step("completed step: 2, seconds: 0.000, Tokens/s/device: inf, loss: nan, lm_loss: 1.0")
    assert math.isnan(step.loss) and step.tokens_per_device == math.inf
    assert not step.finite and FULL.finite
    assert math.isnan(parse_metrics_record('{"step": 2.0, "learning/loss": NaN}').loss)


@pytest.mark.parametrize(
    ("line", "expected"),
    [
        ("] Completed eval after train step 500, loss=0.516, avg_z_loss=0.000", Evaluation(500, 0.516)),
        (
            "average loss after step=20: eval_step_count=4, eval_loss=3.25, total_weights=9",
            Evaluation(20, 3.25),
        ),
        (
            "Completed eval step: 3, seconds: 0.100, running loss=2.500, running mtp_loss=1",
            Evaluation(None, 2.5),
        ),
        ("pyconfig.py:554] Config param target_eval_loss: 0.0", None),
    ],
)
def test_evaluation_lines(line, expected):
    assert parse_evaluation(line) == expected


@pytest.mark.parametrize(
    ("line", "expected"),
    [
        ('{"step": 7.0, "learning/loss": 2.5, "perf/step_time_seconds": 1.5}', Step(7, 1.5, 2.5)),
        ('{"step": 7.0, "eval/avg_loss": 2}', Evaluation(7, 2.0)),
        ('{"step": 7.0, "learning/lo', None),
        ('{"step": "seven", "learning/loss": 2.5}', None),
        ("[1]", None),
    ],
)
def test_metrics_records(line, expected):
    assert parse_metrics_record(line) == expected
