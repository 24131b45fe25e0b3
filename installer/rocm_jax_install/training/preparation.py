"""All that comes before the queue: the recipe, its checks, and the copies of the tokenizer and the data."""

import contextlib
import functools
import os
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any

from rocm_jax_install.base import console
from rocm_jax_install.base.errors import BadInput, Problem
from rocm_jax_install.cluster import node_local, preview, variables
from rocm_jax_install.cluster.hosts import Nodes
from rocm_jax_install.cluster.launchers import launcher_for
from rocm_jax_install.cluster.session import Node
from rocm_jax_install.cluster.variables import Settings
from rocm_jax_install.host.gpus import VISIBILITY_VARIABLES
from rocm_jax_install.runs import checkpoints
from rocm_jax_install.runs.checkpoints import Survey
from rocm_jax_install.runs.folder import EVALUATION_DATA, TRAINING_DATA, RunFolder
from rocm_jax_install.runs.records import Origin, RunRecord
from rocm_jax_install.state.prefix import Generation
from rocm_jax_install.training import (
    base_model,
    checks,
    compilation_cache,
    copies,
    epochs,
    fitting,
    mllog,
    ranks,
    resuming,
    target,
    tuning,
    validation,
)
from rocm_jax_install.training import recipe as recipes
from rocm_jax_install.training.copies import Copier, Tokenizer
from rocm_jax_install.training.layers import USERS
from rocm_jax_install.training.recipe import Recipe, Training


@dataclass
class Preparation:
    generation: Generation
    training: Training
    request: Nodes
    environ: Mapping[str, str]
    tokenizer: Tokenizer | None = None
    origins: Mapping[str, Origin] = field(default_factory=dict)
    # What differs from the launch that is resumed.
    changes: Sequence[str] = ()
    warnings: list[str] = field(default_factory=list)
    fit: fitting.Fit = field(default_factory=fitting.Fit)
    # Whether no node will be reached.
    is_preview: bool = False
    # For the nodes as we expect them, and then as they are.
    recipe: Recipe = field(init=False)
    settings: list[Settings] = field(init=False)
    _planned_for: tuple[Nodes, Sequence[Node], Mapping[str, str]] = field(init=False)

    @property
    def folder(self) -> RunFolder:
        return RunFolder(self.training.folder)

    @property
    def has_queue(self) -> bool:
        return launcher_for(self.request, self.environ).has_queue

    @property
    def _resumed(self) -> RunRecord | None:
        return self.training.earlier if self.training.resumes else None

    @functools.cached_property
    def node_copies(self) -> node_local.Copies:
        return node_local.Copies(self.request, self.generation)

    @property
    def _asked(self) -> Generation:
        """The generation whose MaxText is asked: its imports are most of what a job reads.

        A check is made again before the ranks start, and by then it is known which copy is up to date.
        """
        return self.node_copies.here(may_be_outdated=not (self.is_preview or self.training.source))

    def survey(self) -> Survey:
        """Of the checkpoints, as they are now."""
        attempts = self.folder.attempts()
        return checkpoints.survey(self.recipe.checkpoints, attempts[-1] if attempts else None)

    def plan(self, request: Nodes, nodes: Sequence[Node], environ: Mapping[str, str]) -> None:
        """Work out the recipe, and each rank's variables."""
        generation, training, record = self.generation, self.training, self.generation.record()
        self._planned_for = (request, nodes, environ)
        self.settings = variables.for_nodes(request, nodes, environ, record.platform, training.variables)
        self.recipe = recipes.build(generation, record, training, nodes[0], self.settings[0], self.tokenizer)
        for each in self.settings:
            ranks.add_variables(each, generation, record, training, self.recipe)

    def check(self, node: Node) -> Mapping[str, Any]:
        """Refuse, or add to the warnings. Returns MaxText's options, as far as they are known."""
        asked = self._asked
        try:
            return self._check(node, asked)
        except BadInput:
            if (current := self.node_copies.here()) == asked:
                raise
        return self._check(node, current)

    def _check(self, node: Node, asked: Generation) -> Mapping[str, Any]:
        recipe, is_local = self.recipe, self.request.is_local
        if is_local:
            checks.refuse_broken_rocm(self.generation.record())
        self._check_checkpoints()
        mllog.check(self.training, recipe)
        warnings = checks.missing_files(recipe, is_local, self.training.resumes)
        resolved = None
        # The cpu release can show a job that is meant for GPUs, but cannot tell whether it fits them.
        if self.training.validate and (recipe.on_gpus or recipe.options.get("hardware") == "cpu"):
            resolved = validation.resolve(asked, recipe, self.settings[0], self.environ)
        values = resolved.values if resolved else recipe.options
        if self.tokenizer:
            checks.refuse_small_vocabulary(values, self.tokenizer)
        if resolved:
            checks.refuse_uneven_batch(resolved)
            warnings += checks.capacity_warnings(
                resolved, recipe, node, is_local, tuning.lora_parameters(self.training)
            )
        self.fit = fitting.check(self, asked, node, resolved)
        if self.fit.batch != self.training.fitted_batch:
            self.training = replace(self.training, fitted_batch=self.fit.batch)
            self.plan(*self._planned_for)
            return self._check(node, asked)
        warnings += self.fit.warnings
        self.warnings += [each for each in warnings if each not in self.warnings]
        return values

    def _check_checkpoints(self) -> None:
        if self._resumed:
            has_our_batches = bool(epochs.our_batches(self.training))
            self.changes = resuming.changes(self._resumed, self.recipe, len(self.settings), has_our_batches)
            resuming.refuse_leaving_checkpoints(self.folder, self._resumed, self.recipe)
        if not self.recipe.checkpoints or self.training.benchmark:
            return
        checkpoints.refuse_another_runs(self.folder, self.recipe.checkpoints)
        found = self.survey()
        if found.good is None and found.damaged:
            raise BadInput(
                f"None of the checkpoints in {self.recipe.checkpoints} is good",
                details=[f"That of step {step} {fault}." for step, fault in found.faults().items()],
                hint="Bring one back from a backup, or choose another --output to train from the start.",
            )

    def _tokenizer_name(self) -> str | None:
        options = self.recipe.options
        if self.training.tokenizer or not options.is_from("tokenizer_path", *USERS):
            return self.training.tokenizer
        own = str(options["tokenizer_path"] or "")
        return own if options["dataset_type"] != "synthetic" and "://" not in own else None

    def _find_tokenizer(
        self, copier: Copier, importer: base_model.Importer | None, environ: Mapping[str, str]
    ) -> Tokenizer | None:
        training, name = self.training, self._tokenizer_name()
        if (
            training.validate
            and (name or importer)
            and (maxtext := validation.helper(self._asked, self.environ))
        ):
            maxtext.start()
        if importer and (found := importer.tokenizer(name)):
            return found
        if training.data and not name:
            hint = (
                "Add --tokenizer NAME_OR_PATH. MaxText ships tokenizer.llama2 and tokenizer_llama3.tiktoken."
            )
            raise BadInput("--data needs a tokenizer", hint=hint)
        if not name:
            return None
        if training.data or training.tokenizer:
            return copier.tokenizer(name)
        try:
            return copies.inspect_tokenizer(self.generation, tuple(environ.items()), name)
        except Problem as problem:
            if training.benchmark:
                return None
            if self.request.is_local or training.tiny:
                raise
            # Other nodes may have a tokenizer that this machine lacks.
            self.warnings.append(f"{problem.summary}. Its size was not checked.")
            return None

    def prepare(self, *, writes: bool) -> None:
        """The copies take their places only once nothing has been refused."""
        request, environ = self.request, {**self.environ, **self.training.variables, **self.request.variables}
        if request.needs_gpus and not environ.keys() & {"GPUS_PER_NODE", *VISIBILITY_VARIABLES}:
            request = replace(request, gpus_per_node=launcher_for(request, self.environ).expected_gpus())
        self.is_preview, gpu = not writes, target.expected_gpu(self.generation.record(), request, environ)
        self.training = replace(self.training, expected_gpu=gpu)
        nodes = preview.placeholder_nodes(request, self.environ, self.generation)
        self.plan(request, nodes, self.environ)
        if token := self.settings[0].get("HF_TOKEN"):
            environ["HF_TOKEN"] = token.value
        began_with = self._resumed.copies if self._resumed else None
        has_cache = copies.has_own_cache(environ)
        with (
            copies.copying_helper(self.generation, environ, bool(self.training.source)) as helper,
            base_model.prover(self._asked, self.environ) as prover,
            contextlib.closing(
                Copier(self.generation, helper, self.folder, writes, began_with, has_cache)
            ) as copier,
        ):
            training, importer = self.training, None
            if training.source:
                checking = prover if training.validate else None
                importer = base_model.Importer(copier, checking, training.compilation_cache, training.source)
                self.training = replace(training, base=importer.describe())
            self.tokenizer = self._find_tokenizer(copier, importer, environ)
            self.plan(request, nodes, self.environ)
            earlier_warnings = list(self.warnings)
            self.check(nodes[0])
            if self.training.data:
                self._copy_data(copier)
                # The steps are known only now.
                self.warnings = earlier_warnings
                self.plan(request, nodes, self.environ)
                self.check(nodes[0])
            if importer:
                importer.copy(self.recipe.name)
            copier.commit()
            self.origins = copier.origins

    def _copy_data(self, copier: Copier) -> None:
        training, options = self.training, self.recipe.options
        if epochs.has_text_copies(training):
            copier.keep_text(TRAINING_DATA, training.data)
            if training.eval_data:
                copier.keep_text(EVALUATION_DATA, training.eval_data)
            return
        # The small one first, so that its mistakes do not wait for the large one.
        held_out = copier.corpus(EVALUATION_DATA, training.eval_data, options) if training.eval_data else None
        corpus = copier.corpus(TRAINING_DATA, training.data, options, training.eval_data)
        self.training = replace(training, corpus=corpus, eval_corpus=held_out)

    def remember(self) -> None:
        """Write the run's record, as the ranks are about to start."""
        earlier, place = self.folder.record(), self.recipe.checkpoints
        record = RunRecord(
            id=earlier.id if earlier else os.urandom(8).hex(),
            generation=str(self.generation.path),
            folder=str(self.folder.path),
            directory=os.getcwd(),
            checkpoints=self.folder.relative(place) if place else self.recipe.checkpoints_place,
            command=resuming.command_of(self.training, self.recipe),
            options=resuming.options_of(self.recipe, len(self.settings)),
            copies=dict(self.origins),
        )
        record.write(self.folder.record_file)
        if place and not self.training.benchmark:
            checkpoints.claim(self.folder, record.id, place)

    @property
    def copies(self) -> list[Path]:
        """What the nodes must be able to read in the run's folder."""
        return [self.folder.path / name for name in self.origins]


@contextlib.contextmanager
def prepared(
    generation: Generation, training: Training, request: Nodes, environ: Mapping[str, str]
) -> Iterator[Preparation]:
    """Lock the run's folder, refuse what can be refused, and copy what the ranks will read."""
    run = Preparation(generation, replace(training, folder=training.folder.absolute()), request, environ)
    with run.folder.claimed():
        try:
            run.prepare(writes=True)
        finally:
            validation.close()
        if training.compilation_cache:
            compilation_cache.trim(training.compilation_cache, environ)
        if run.has_queue and run.fit.lines:
            console.say("\n".join(run.fit.lines))
        for warning in run.warnings:
            console.warn(warning)
        yield run
