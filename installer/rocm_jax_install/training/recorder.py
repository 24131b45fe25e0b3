"""Writes one attempt into the run's folder, as it happens."""

import json
import shutil
import time
from collections.abc import Mapping, Sequence
from dataclasses import dataclass

from rocm_jax_install.base import console, files
from rocm_jax_install.base.redact import MASK, is_secret_name
from rocm_jax_install.cluster.session import Node
from rocm_jax_install.cluster.variables import Setting, Settings
from rocm_jax_install.runs import checkpoints
from rocm_jax_install.runs.records import Attempt
from rocm_jax_install.state import marks
from rocm_jax_install.training import description
from rocm_jax_install.training.preparation import Preparation


@dataclass(frozen=True)
class Recorder:
    run: Preparation
    nodes: Sequence[Node]

    def begin(self, started: float, restart: int) -> Attempt:
        """From here on nothing is refused, and the folder changes."""
        run, folder, recipe = self.run, self.run.folder, self.run.recipe
        good, gpus = self._last_good_checkpoint(), self.nodes[0].facts.gpus or []
        attempt = Attempt(
            number=len(folder.attempts()) + 1,
            restart=restart,
            started=started,
            nodes=[node.name for node in self.nodes],
            devices=len(self.nodes) * (recipe.target.devices_per_node or 0) or None,
            gpu=recipe.target.gpu,
            architecture=recipe.target.arch,
            compute_units=gpus[0].compute_units if gpus else None,
            logs=[folder.log(node.rank).name for node in self.nodes],
            planned_steps=recipe.planned_steps,
            predicted_gib=run.fit.predicted_gib,
            allowed_gib=run.fit.allowed_gib,
            resumed_from=good,
            checkpoint=good,
            checkpoint_bytes=checkpoints.size_of(recipe.checkpoints, good),
        )
        run.remember()
        if recipe.checkpoints and not run.training.benchmark:
            marks.keep_for_run(run.generation, folder.record_file, recipe.checkpoints)
        is_in_bucket = recipe.keeps_checkpoints and not recipe.checkpoints
        folder.begin(attempt, keeps_metrics=good is not None or is_in_bucket)
        shutil.copyfile(run.generation.record_path, folder.installed)
        self._write_launch(run.settings)
        return attempt

    def _last_good_checkpoint(self) -> int | None:
        place, found = self.run.recipe.checkpoints, self.run.survey()
        way_on = "starts again" if found.good is None else f"goes back to step {found.good}"
        for step, fault in found.faults().items():
            console.warn(f"The checkpoint of step {step} {fault}. It is set aside, and the run {way_on}.")
        for earlier in self.run.folder.attempts()[-1:]:
            if place and earlier.checkpoint not in (None, *checkpoints.saved_steps(place)) and earlier.ending:
                console.warn(f"The checkpoint of step {earlier.checkpoint} is gone, so the run {way_on}.")
        if place and place == self.run.folder.checkpoints():
            checkpoints.clear_the_way(place, found)
        return found.good

    def first_step(self, step: int, restored: int | None) -> None:
        self.run.folder.update(first_step=step, first_step_at=time.time(), resumed_from=restored)

    def variables(self, node: Node, real: Mapping[str, str]) -> None:
        """Those that the training process really had."""
        shown = {name: MASK if is_secret_name(name) else value for name, value in real.items()}
        text = json.dumps({"format": 1, "node": node.name, "variables": shown}, indent=2)
        files.write_atomically(self.run.folder.variables(node.rank), text + "\n")
        if node.rank == 0:
            self._write_launch([self._with_sources(shown)])

    def _with_sources(self, real: Mapping[str, str]) -> Settings:
        record, planned = self.run.generation.record(), self.run.settings[0]
        setter = "Primus or MaxText" if self.run.recipe.route == "primus" else "MaxText"
        sources = {name: "env.sh" for name, value in record.variables.items() if real.get(name) == value}
        sources |= dict.fromkeys(record.activation.paths, "env.sh and your shell")
        sources |= {
            name: each.source for name, each in planned.items() if real.get(name) in (each.value, MASK)
        }
        return {name: Setting(value, sources.get(name, setter)) for name, value in real.items()}

    def _write_launch(self, settings: Sequence[Settings]) -> None:
        text = description.in_full(self.run, self.nodes, settings)
        files.write_atomically(self.run.folder.launch, (text + "\n").encode(errors="replace"))

    def end(self, last_step: int | None, **facts: object) -> Attempt:
        """Record the facts, and what is left of the work in the checkpoints."""
        place = self.run.recipe.checkpoints
        self.run.folder.update(ended=time.time(), last_step=last_step, **facts)
        good, saved = self.run.survey().good, None
        if place and place.exists():
            saved = last_step is None or (good is not None and good >= last_step)
        return self.run.folder.update(
            checkpoint=good, checkpoint_bytes=checkpoints.size_of(place, good), saved=saved
        )
