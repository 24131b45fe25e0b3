"""Writes a run's progress as MLPerf's result log. It is in the open division: nobody has reviewed the run."""

import json
import time
from pathlib import Path
from typing import TYPE_CHECKING

from rocm_jax_install.base import files
from rocm_jax_install.base.errors import BadInput
from rocm_jax_install.runs.folder import RunFolder
from rocm_jax_install.runs.records import Attempt
from rocm_jax_install.training import epochs, tuning
from rocm_jax_install.training.recipe import Recipe, Training

if TYPE_CHECKING:
    from rocm_jax_install.training.preparation import Preparation

_POINT, _START, _END = "POINT_IN_TIME", "INTERVAL_START", "INTERVAL_END"
_HYPERPARAMETERS = {
    "seed": "data_shuffle_seed",
    "max_steps": "steps",
    "max_sequence_length": "max_target_length",
    "gradient_accumulation_steps": "gradient_accumulation_steps",
    "opt_base_learning_rate": "learning_rate",
    "opt_learning_rate_warmup_factor": "warmup_steps_fraction",
    "opt_learning_rate_training_steps": "steps",
    "opt_adamw_weight_decay": "adam_weight_decay",
    "opt_gradient_clip_norm": "gradient_clipping_threshold",
}


def check(training: Training, recipe: Recipe) -> None:
    if recipe.target_loss and not recipe.evaluates and not training.benchmark:
        raise BadInput(
            "target_eval_loss would be ignored: the run has no evaluation", hint="Add --eval-data."
        )
    if not (path := training.mllog):
        return
    if not recipe.target_loss:
        raise BadInput("--mllog needs a loss to reach", hint="Add target_eval_loss=LOSS, and --eval-data.")
    record = RunFolder(training.folder).record()
    if path.exists() and not (record and record.command.flags.get("mllog") == str(path)):
        raise BadInput(f"--mllog would replace {path}, which this run did not make")
    if not files.can_write(path.parent):
        raise BadInput(f"--mllog: cannot write to {path.parent}")


def _benchmark(run: "Preparation") -> str:
    base, name = run.training.base, run.recipe.name
    if not (base and run.recipe.lora):
        return name
    like = tuning.tuned_like(run.generation, base)
    return "llama2_70b_lora" if like and like.name == "llama2-70b" else f"{name}_lora"


class ResultLog:
    """A resumed run goes on in the same file, and its clock has run meanwhile."""

    def __init__(self, path: Path, run: "Preparation", attempt: Attempt) -> None:
        self._path, self._target = path, run.recipe.target_loss or 0.0
        self._batch = epochs.global_batch(run.recipe.options, attempt.devices or 1)
        earlier = path.read_text() if attempt.resumed_from is not None and path.exists() else ""
        self._has_started, self._has_stopped = ('"run_start"' in earlier), ('"run_stop"' in earlier)
        self._samples = 0
        if not earlier:
            path.parent.mkdir(parents=True, exist_ok=True)
            path.write_text("")
            self._describe(run, attempt)

    def _describe(self, run: "Preparation", attempt: Attempt) -> None:
        training, options = run.training, run.recipe.options
        self._write("init_start", _START)
        values = {
            "submission_benchmark": _benchmark(run),
            "submission_org": "unofficial",
            "submission_division": "open",
            "submission_status": "onprem",
            "submission_platform": f"{attempt.devices or 1}x{attempt.gpu or 'CPU'}",
            "global_batch_size": self._batch,
            "train_samples": training.corpus and training.corpus.rows,
            "eval_samples": training.eval_corpus and training.eval_corpus.rows,
            **{key: options.get(option) for key, option in _HYPERPARAMETERS.items()},
        }
        if lora := run.recipe.lora:
            values |= {"lora_rank": lora.rank, "lora_alpha": lora.alpha}
        for key, value in values.items():
            self._write(key, _POINT, value)

    def _write(self, key: str, kind: str, value: object = None, **metadata: object) -> None:
        event = {"namespace": "", "time_ms": int(time.time() * 1000), "event_type": kind, "key": key}
        if not self._has_stopped:
            with self._path.open("a") as file:
                print(":::MLLOG", json.dumps({**event, "value": value, "metadata": metadata}), file=file)

    def start(self) -> None:
        if not self._has_started:
            self._write("init_stop", _END)
            self._write("run_start", _START)
        self._has_started = True

    def evaluation(self, step: int, loss: float) -> None:
        self._samples = (step + 1) * self._batch
        self._write("eval_accuracy", _POINT, loss, samples_count=self._samples)
        if loss <= self._target:
            self.stop("success")

    def stop(self, status: str) -> None:
        self._write("run_stop", _END, samples_count=self._samples, status=status)
        self._has_stopped = True
