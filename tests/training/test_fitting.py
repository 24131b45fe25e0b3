"""The search for a batch, and what happens where nothing can be compiled. real_rocm/ has the compiles."""

import json
import re

from hypothesis import assume, given
from hypothesis import strategies as st

from rocm_jax_install.training.fitting import largest_batch
from rocm_jax_install.training.step_memory import Compiled

LIMIT = 186.2


def search(total_at, state, start):
    compiled = set()

    def compile_at(batch):
        compiled.add(batch)
        return Compiled(state_gib=state, total_gib=total_at(batch))

    batch, gib = largest_batch(compile_at, start, LIMIT)
    assert len(compiled) <= 3 and min(compiled) >= 1
    return batch, gib


@given(st.integers(1, 200), st.integers(0, 100), st.integers(1, 90), st.integers(1, 64))
def test_three_compiles_find_the_largest_batch_where_memory_grows_in_a_line(state, fixed, each, start):
    def total_at(batch):
        return state + fixed + each * batch

    assume(total_at(start) > LIMIT)
    largest = max((batch for batch in range(1, start) if total_at(batch) <= LIMIT), default=0)
    assert search(total_at, state, start) == (largest, total_at(max(1, largest)))


def test_a_step_that_shrinks_ever_less_gets_a_batch_below_all_that_were_too_large():
    batch, gib = search({16: 400, 7: 220, 5: 190}.get, 10, 16)
    assert (batch, gib) == (4, 175)


def test_without_a_real_compiler_the_run_goes_on_with_a_warning(run):
    done = run("steps=2", env={"ROCM_JAX_GPU": "mi300x"})
    assert done.stderr.count("The step's memory was not checked") == 1
    assert run.attempts[0]["predicted_gib"] is None and run.endings == ["finished"]


def test_a_resumed_run_keeps_the_batch_that_was_chosen_for_it(run):
    run.through_primus()
    config = run.prefix / "current/Primus/examples/maxtext/configs/MI300X/llama2_7B-pretrain.yaml"
    shipped = config.read_text()
    config.write_text(shipped + "modules: {pre_trainer: {overrides: {per_device_batch_size: 12}}}\n")
    try:
        run("steps=2", "--restarts=1")
        record = json.loads((run.folder / "run.json").read_text())
        record["options"]["per_device_batch_size"] = 5
        (run.folder / "run.json").write_text(json.dumps(record))
        shown = run.again("steps=4", "--dry-run").stdout
    finally:
        config.write_text(shipped)
    assert re.search(r"per_device_batch_size=5 +# as the run began", shown)


def test_a_gpu_that_the_environment_is_not_for_is_refused(run):
    said = run(env={"ROCM_JAX_GPU": "H100"}, expect=2).stderr
    assert "ROCM_JAX_GPU is `H100`" in said and "MI300X" in said and not run.folder.exists()
