"""What we add to MaxText's training loop, so that a run can be followed. None of it changes the training."""

import functools
import importlib
import math
import weakref
from collections.abc import Callable, Mapping
from itertools import islice
from pathlib import Path
from typing import Any

from .patches import Patch, Report, UnknownMaxText, apply_or_warn, log, wrap

_LOGGER = "maxtext.common.metric_logger"
_FLUSH_SECONDS = 30


def log_rate(_job: Mapping[str, Any], _report: Report) -> None:
    def write(call: Callable[[], Any], given: Mapping[str, Any]) -> Any:
        if (rate := given["metrics"].get("scalar", {}).get("learning/current_learning_rate")) is not None:
            log(f"Learning rate: {float(rate):.2e}")
        return call()

    wrap(_LOGGER, "MetricLogger.write_metrics", "metrics step", write)


def keep_metrics(_job: Mapping[str, Any], _report: Report) -> None:
    """MaxText empties the file for whatever is numbered 0: a step, its evaluation, or a batch of one."""
    written: set[str] = set()

    def write(call: Callable[[], Any], given: Mapping[str, Any]) -> Any:
        logger = given["self"]
        if given.get("metric_type") == "running_eval":
            return logger.log_metrics(given["metrics"], given["step"], "running_eval")
        path = logger.config.metrics_file
        earlier = Path(path).read_text() if given["step"] == 0 and path in written else ""
        try:
            return call()
        finally:
            if earlier:
                Path(path).write_text(earlier + Path(path).read_text())
            if path:
                written.add(path)

    wrap(_LOGGER, "MetricLogger.write_metrics", "metrics step", write)


def write_tensorboard_files(_job: Mapping[str, Any], _report: Report) -> None:
    """Away from Google Cloud, MaxText's own writer does nothing."""

    def writer(call: Callable[[], Any], given: Mapping[str, Any]) -> Any:
        if importlib.import_module("jax").process_index() != 0:
            return call()
        ours = tensorboard.SummaryWriter(given["tensorboard_dir"], flush_secs=_FLUSH_SECONDS)
        # MaxText would write the value of every option as text, tokens too.
        ours.add_text = lambda *_, **__: None
        return ours

    try:
        tensorboard = importlib.import_module("tensorboardX")
    except ImportError:
        raise UnknownMaxText("tensorboardX") from None
    wrap("maxtext.utils.max_utils", "initialize_summary_writer", "tensorboard_dir", writer)


class _Evaluations:
    """MaxText evaluates only at its intervals. These are the two at the ends, by its own compiled step."""

    def __init__(self, report: Report) -> None:
        self._report = report
        self._loss_of: Callable[[Any], float] | None = None
        self._logger: Any = None
        self._trained: int | None = None
        self._evaluated: int | None = None

    def before(self, call: Callable[[], Any], given: Mapping[str, Any]) -> Any:
        train_step, eval_step = call()
        # Later calls compile variants of the step. DiLoCo's state is not the one that it evaluates.
        if eval_step and not self._loss_of and not getattr(given["config"], "enable_diloco", False):
            self._loss_of = _evaluator(eval_step, given, self._report)
            state = importlib.import_module("jax").device_put(given["state"], given["state_mesh_shardings"])
            if (loss := self._measure(state)) is not None:
                log(f"Evaluated before the first step: {loss:.3f}")
                self._report("evaluation-before", loss)
        return train_step, eval_step

    def note_logger(self, call: Callable[[], Any], given: Mapping[str, Any]) -> Any:
        self._logger = given["self"]
        return call()

    def note(self, call: Callable[[], Any], given: Mapping[str, Any]) -> Any:
        is_final = given.get("metric_type") != "running_eval"
        if is_final and "eval/avg_loss" in given["metrics"].get("scalar", {}):
            self._evaluated = int(given["step"])
            self._report("evaluation", [self._evaluated, float(given["metrics"]["scalar"]["eval/avg_loss"])])
        return call()

    def after(self, call: Callable[[], Any], given: Mapping[str, Any]) -> Any:
        """MaxText asks for a save with each step, and once more without one when it has finished."""
        result, last = call(), given["config"].steps - 1
        if given["step"] is not None:
            self._trained = int(given["step"])
        elif self._trained == last != self._evaluated and (loss := self._measure(given["state"])) is not None:
            # In MaxText's words, which `report` and other readers of its log know.
            log(f"Completed eval after train step {last}, loss={loss:.3f}")
            self._record({"scalar": {"eval/avg_loss": loss}}, last, given["config"])
            self._report("evaluation", [last, loss])
        return result

    def _measure(self, state: object) -> float | None:
        try:
            return self._loss_of(state) if self._loss_of else None
        except (AttributeError, KeyError, TypeError) as error:
            self._report("warning", f"This MaxText evaluates only at its intervals: {error!r:.200}")
            return None

    def _record(self, metrics: Mapping[str, Any], step: int, config: Any) -> None:
        if self._logger and config.metrics_file:
            self._logger.write_metrics_locally(metrics, step)
        if self._logger and config.enable_tensorboard:
            self._logger.write_metrics_to_tensorboard(metrics, step, "eval")


def _evaluator(eval_step: Any, given: Mapping[str, Any], report: Report) -> Callable[[Any], float]:
    jax, linen = importlib.import_module("jax"), importlib.import_module("flax.linen")
    config, mesh, model = given["config"], given["mesh"], given["model"]
    # Grain's iterators fail to close if they live until Python exits.
    batches = weakref.proxy(given["eval_data_iterator"])

    def loss_of(state: Any) -> float:
        # From 0.2.4, an evaluation has sharding rules of its own.
        own = config.get_keys().get("logical_axis_rules_for_eval")
        find_sharding = importlib.import_module("maxtext.utils.sharding").get_input_data_sharding
        sharding = find_sharding(config, mesh, rules=own) if own else find_sharding(config, mesh)
        keys = [jax.random.PRNGKey(0)] if isinstance(model, linen.Module) else []
        total = targets = 0.0
        if hasattr(batches, "reset"):
            batches.reset()
        for batch in islice(batches, config.eval_steps if config.eval_steps > 0 else None):
            placed = jax.device_put(batch, sharding)
            with jax.set_mesh(mesh), linen.logical_axis_rules(own or config.logical_axis_rules):
                figures = eval_step(state, placed, *keys)["scalar"]
            total += float(figures["evaluation/total_loss"])
            targets += float(figures["evaluation/total_weights"])
            report("progress")
        return total / targets if targets else math.nan

    return loss_of


def evaluate_at_both_ends(_job: Mapping[str, Any], report: Report) -> None:
    evaluations = _Evaluations(report)
    needed = "config model mesh state state_mesh_shardings eval_data_iterator"
    wrap("maxtext.utils.train_utils", "jit_train_and_eval_step", needed, evaluations.before)
    wrap(_LOGGER, "MetricLogger.__init__", "", evaluations.note_logger)
    wrap(_LOGGER, "MetricLogger.write_metrics", "metrics step", evaluations.note)
    wrap("maxtext.common.checkpointing", "maybe_save_checkpoint", "state config step", evaluations.after)


def report_first_batch(_job: Mapping[str, Any], report: Report) -> None:
    """The step has been compiled by then, and MLPerf's clock starts."""
    once = functools.cache(lambda: report("first-batch"))

    def load(call: Callable[[], Any], _given: Mapping[str, Any]) -> Any:
        once()
        return call()

    wrap("maxtext.common.data_loader", "DataLoader.load_next_batch_pre_sharding", "", load)


def apply(job: Mapping[str, Any], report: Report) -> None:
    if job["writes_mllog"]:
        report_first_batch(job, report)
    additions: dict[Patch, str] = {}
    if job["logs_rate"]:
        additions[log_rate] = "the learning rate is not shown"
    if job["evaluates"]:
        additions[keep_metrics] = "an evaluation may empty the metrics file"
    if job["evaluates_at_both_ends"]:
        additions[evaluate_at_both_ends] = "it evaluates only at its intervals"
    if job["writes_tensorboard"]:
        additions[write_tensorboard_files] = "there are no TensorBoard files"
    apply_or_warn(additions, job, report)
