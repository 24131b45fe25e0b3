"""The last line of a run that has passed."""

from collections.abc import Sequence

from rocm_jax_install.base.text import format_duration, plural
from rocm_jax_install.runs.records import Attempt
from rocm_jax_install.training.launch import Outcome
from rocm_jax_install.training.preparation import Preparation


def last_line(run: Preparation, outcome: Outcome | None) -> str:
    saved = run.survey().good
    if not (outcome and outcome.first_step and outcome.last_step and outcome.attempt.ended):
        way_on = f"Raise {'--epochs or ' if run.training.corpus else ''}`steps`"
        if any(latest.reached_target for latest in run.folder.attempts()[-1:]):
            way_on = "Lower target_eval_loss"
        held = f"{run.folder.path} holds its checkpoint of step {saved}"
        return f"This run has finished: {held}. {way_on} to train on."
    first, last = outcome.first_step, outcome.last_step
    duration = format_duration(outcome.attempt.ended - outcome.attempt.started)
    sentences = [f"Trained {plural(last.step - first.step + 1, 'step')} in {duration}"]
    if first.loss is not None and last.loss is not None:
        sentences[0] += f"; the loss went from {first.loss:.3f} to {last.loss:.3f}"
    if (after := outcome.attempt.evaluation_loss_after) is not None:
        before = _loss_before_training(run.folder.attempts())
        start = "is" if before is None else f"was {before:.3f} before training, and is"
        sentences.append(f"The evaluation loss {start} {after:.3f}")
    if target := run.recipe.target_loss:
        sentences.append(
            f"The target of {target:g} was {'' if outcome.attempt.reached_target else 'not '}reached"
        )
    if saved is not None:
        sentences.append(f"The checkpoint of step {saved} is saved in {run.recipe.checkpoints}/{saved}")
    elif run.recipe.keeps_checkpoints:
        sentences.append(f"The checkpoints are in {run.recipe.checkpoints_place}")
    else:
        sentences[-1] += "."
    return ". ".join(sentences)


def _loss_before_training(attempts: Sequence[Attempt]) -> float | None:
    """That of the attempt with which the run began, however often it has been resumed since."""
    starts = [each for each in attempts if each.resumed_from is None and each.first_step is not None]
    return starts[-1].evaluation_loss_before if starts else None
