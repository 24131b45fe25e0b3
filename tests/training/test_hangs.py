"""When a silence is a hang, and who is to blame. Time is simulated, as the real waits take hours."""

import json
from types import SimpleNamespace

import pytest

from rocm_jax_install.training import hangs

PACKAGES = "/prefix/venv/lib/python3.12/site-packages"
LOOP = f"{PACKAGES}/maxtext/trainers/pre_train/train.py:700 in train_loop"
IN_JAX = ["array.py:614 in _value", "profiler.py:384 in wrapper", "array.py:300 in __float__"]
WAITING = {"frames": [*(f"{PACKAGES}/jax/_src/{frame}" for frame in IN_JAX), LOOP]}
ELSEWHERE = {"frames": [LOOP]}
OWN_CODE = {"frames": ["/home/me/loader.py:3 in read", LOOP]}
SAVE = f"{PACKAGES}/orbax/checkpoint/checkpoint_manager.py:1400 in save"
SAVING = {"frames": [SAVE, LOOP]}
AT_BARRIER = {
    "frames": [f"{PACKAGES}/jax/experimental/multihost_utils.py:50 in sync_global_devices", SAVE, LOOP]
}
COMPILING = {"frames": [f"{PACKAGES}/jax/_src/compiler.py:360 in backend_compile_and_load", LOOP]}


class Job:
    def __init__(self, monkeypatch, ranks=2, timeout=None):
        self.now, self.step, self.is_asked = 0.0, 0, False
        monkeypatch.setattr(hangs, "time", SimpleNamespace(monotonic=lambda: self.now))
        self.nodes = [SimpleNamespace(rank=rank, name=f"node{rank}") for rank in range(ranks)]
        self.watch = hangs.HangWatch(self, timeout)

    def ask_for_stacks(self, force):
        self.is_asked = True

    def silent(self, seconds, *stacks):
        """The seconds after which the job is ended, or None."""
        for second in range(seconds):
            self.now += 1
            if self.is_asked:
                self.is_asked = False
                for node, stack in zip(self.nodes, stacks, strict=True):
                    self.watch.note_stack(node, json.dumps({"threads": ["MainThread"], **stack}))
            if self.watch.should_end():
                return second
        return None

    def train(self, steps, seconds):
        for _ in range(steps):
            assert self.silent(seconds, *[WAITING] * len(self.nodes)) is None
            self.watch.note_line(f"completed step: {self.step}, seconds: {seconds}, loss: 2.0")
            self.step += 1


@pytest.mark.parametrize(("step_seconds", "patience"), [(1, 180), (9, 180), (14, 280), (600, 12_000)])
def test_the_patience_follows_the_steps(monkeypatch, step_seconds, patience):
    job = Job(monkeypatch)
    job.train(6, step_seconds)
    assert job.silent(20_000, WAITING, OWN_CODE) == pytest.approx(patience, abs=5)
    assert job.watch.reason.endswith("It is stuck at /home/me/loader.py:3 in read")


@pytest.mark.parametrize("work", [SAVING, COMPILING, WAITING | {"threads": ["async_save"]}])
@pytest.mark.parametrize("seconds", [44, 175, 200, 3400])
def test_long_work_is_no_hang_nor_is_the_step_after_it(monkeypatch, work, seconds):
    job = Job(monkeypatch)
    job.train(6, 2)
    assert job.silent(seconds, work, WAITING) is None
    job.train(1, 100)
    job.train(3, 2)
    assert job.silent(4000, work, WAITING) == pytest.approx(3600, abs=5)


@pytest.mark.parametrize(("frozen", "ended_after"), [(OWN_CODE, 180), (COMPILING, 3600)])
def test_a_save_is_no_excuse_while_a_rank_keeps_the_gil(monkeypatch, frozen, ended_after):
    job = Job(monkeypatch)
    job.train(6, 2)
    stacks = WAITING | {"threads": ["async_save"]}, frozen | {"threads": []}
    assert job.silent(4000, *stacks) == pytest.approx(ended_after, abs=5)


def test_before_there_is_a_rhythm_it_waits_half_an_hour(monkeypatch):
    assert Job(monkeypatch).silent(4000, WAITING, OWN_CODE) == pytest.approx(1800, abs=5)


def test_an_evaluation_is_progress_and_chatter_is_not(monkeypatch):
    job = Job(monkeypatch)
    job.train(6, 2)
    for batch in range(10):
        job.watch.note_line(f"Completed eval step: {batch}, loss: 2.0")
        assert job.silent(100, WAITING, WAITING) is None
    job.watch.note_line("retrying")
    assert job.silent(100, WAITING, WAITING) is not None


@pytest.mark.parametrize(("timeout", "ended_after"), [(30, pytest.approx(30, abs=3)), (0, None)])
def test_the_users_timeout_holds(monkeypatch, timeout, ended_after):
    assert Job(monkeypatch, timeout=timeout).silent(9000, SAVING, WAITING) == ended_after


@pytest.mark.parametrize(
    ("stacks", "suspect"),
    [
        ([WAITING, WAITING | {"state": "stopped"}], 1),
        ([ELSEWHERE, WAITING, {"state": "blocked"}, WAITING], 2),
        ([ELSEWHERE, WAITING, OWN_CODE, WAITING], 2),
        ([AT_BARRIER, OWN_CODE], 1),
        ([WAITING, ELSEWHERE, WAITING], 1),
        ([WAITING, ELSEWHERE], None),
        ([WAITING, WAITING, WAITING], None),
        ([OWN_CODE, OWN_CODE], None),
    ],
)
def test_only_a_node_that_stands_out_is_named(monkeypatch, stacks, suspect):
    job = Job(monkeypatch, len(stacks))
    job.train(6, 2)
    assert job.silent(300, *stacks) and job.watch.suspect == suspect
