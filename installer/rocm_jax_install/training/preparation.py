"""All that comes before the queue: the recipe, its checks, and the copies of the tokenizer and the data."""

import contextlib
import functools
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any

from rocm_jax_install.base import console
from rocm_jax_install.base.errors import BadInput, Problem
from rocm_jax_install.base.redact import MASK, is_secret_name
from rocm_jax_install.base.text import format_size
from rocm_jax_install.cluster import node_local, preview, variables
from rocm_jax_install.cluster.hosts import Nodes
from rocm_jax_install.cluster.launchers import launcher_for
from rocm_jax_install.cluster.session import Node
from rocm_jax_install.cluster.variables import Settings
from rocm_jax_install.host.gpus import VISIBILITY_VARIABLES
from rocm_jax_install.runs.folder import RunFolder
from rocm_jax_install.state.prefix import Generation
from rocm_jax_install.training import checks, compilation_cache, corpus, ranks, run_folder, validation
from rocm_jax_install.training import recipe as recipes
from rocm_jax_install.training.corpus import Copier, Corpus, Split, Tokenizer
from rocm_jax_install.training.recipe import Recipe, Training

_DATA_OPTIONS = {
    "hf": ("hf_path", "hf_name", "hf_data_dir", "hf_train_files"),
    "grain": ("grain_train_files", "grain_train_mixture_config_path"),
    "tfds": ("dataset_name", "dataset_path"),
}


@dataclass
class Preparation:
    generation: Generation
    training: Training
    choice: Nodes
    user: Mapping[str, str]
    tokenizer: Tokenizer | None = None
    corpus: Corpus | None = None
    warnings: list[str] = field(default_factory=list)
    # For the nodes as we expect them.
    recipe: Recipe = field(init=False)

    @functools.cached_property
    def _asked(self) -> Generation:
        """The generation whose MaxText is asked: its imports are most of what a job reads."""
        return (self.choice.node_local and node_local.copy_here(self.generation)) or self.generation

    def plan(
        self, choice: Nodes, nodes: Sequence[Node], user: Mapping[str, str]
    ) -> tuple[Recipe, list[Settings]]:
        generation, training, record = self.generation, self.training, self.generation.record()
        settings = variables.for_nodes(choice, nodes, user, record.platform, training.variables)
        recipe = recipes.decide(generation, record, training, nodes[0], settings[0], self.tokenizer)
        for each in settings:
            ranks.add_variables(each, generation, record, training, recipe)
        return recipe, settings

    def check(self, recipe: Recipe, node: Node, settings: Settings) -> Mapping[str, Any]:
        """Refuse, or add to the warnings. Returns MaxText's options, as far as they are known."""
        run_folder.refuse_other_checkpoints(
            self.training.folder, recipe.checkpoints, int(settings["NNODES"].value)
        )
        warnings = checks.missing_files(recipe, self.choice.is_local)
        # The cpu release can show a job that is meant for GPUs, but cannot tell whether it fits them.
        asks = self.training.validate and (recipe.on_gpus or recipe.effective.get("hardware") == "cpu")
        saved = run_folder.saved_steps(recipe.checkpoints)
        is_foreign = saved and not run_folder.read(self.training.folder)
        foreign = Path(f"{recipe.checkpoints}/{saved[-1]}/items") if is_foreign else None
        resolved = validation.resolve(self._asked, recipe, settings, self.user, foreign) if asks else None
        values = resolved.values if resolved else recipe.effective
        if self.tokenizer:
            checks.refuse_small_vocabulary(values, self.tokenizer)
        if resolved:
            checks.refuse_uneven_batch(resolved)
            warnings += checks.capacity_warnings(resolved, recipe, node, self.choice.is_local, len(saved))
        run_folder.refuse_changes(self.training.folder, self.fixed(recipe))
        self.warnings += [each for each in warnings if each not in self.warnings]
        return values

    def fixed(self, recipe: Recipe) -> dict[str, Any]:
        """What a resumed run must not change: the model, and what gives its place in the data a meaning."""
        keys = [*run_folder.SHAPE, "dataset_type"]
        if self.training.data:
            keys += ["max_target_length", "train_data_columns", "data_shuffle_seed"]
        return {key: recipe.effective[key] for key in keys if key in recipe.effective} | self._fixed_names(
            recipe
        )

    def _fixed_names(self, recipe: Recipe) -> dict[str, Any]:
        tokenizer = self.tokenizer.name if self.tokenizer else self._tokenizer_name(recipe)
        return {
            "model": recipe.name,
            "--data": ", ".join(map(corpus.absolute, self.training.data)) or "none",
            "tokenizer": corpus.absolute(tokenizer) if tokenizer else "none",
        }

    def _tokenizer_name(self, recipe: Recipe) -> str | None:
        configured = recipe.configured.get("tokenizer_path", ("",))[0]
        own = str(self.training.overrides.get("tokenizer_path") or configured)
        is_used = recipe.effective["dataset_type"] != "synthetic" and "://" not in own
        return self.training.tokenizer or (own if is_used else None)

    def _find_tokenizer(self, copier: Copier, recipe: Recipe) -> Tokenizer | None:
        training, name = self.training, self._tokenizer_name(recipe)
        if training.data and not name:
            hint = (
                "Add --tokenizer NAME_OR_PATH. MaxText ships tokenizer.llama2 and tokenizer_llama3.tiktoken."
            )
            raise BadInput("--data needs a tokenizer", hint=hint)
        copy = bool(training.data or training.tokenizer)
        try:
            return copier.tokenizer(name, copy=copy) if name else None
        except Problem as problem:
            # Other nodes may have a tokenizer that this machine lacks.
            if copy or (training.needs_tokenizer_now and (self.choice.is_local or training.tiny)):
                raise
            self.warnings += [f"{problem.summary}. Its size was not checked."] * training.needs_tokenizer_now
            return None

    def prepare(self, *, writes: bool) -> None:
        training, choice, user = self.training, self.choice, self.user
        env = {**user, **training.variables, **choice.variables}
        if choice.needs_gpus and not env.keys() & {"GPUS_PER_NODE", *VISIBILITY_VARIABLES}:
            choice = replace(choice, gpus_per_node=launcher_for(choice, user).expected_gpus())
        nodes = preview.placeholder_nodes(choice, user, self.generation)
        recipe, settings = self.plan(choice, nodes, user)
        run_folder.refuse_changes(training.folder, self._fixed_names(recipe))
        env |= {"HF_TOKEN": settings[0]["HF_TOKEN"].value} if "HF_TOKEN" in settings[0] else {}
        copier = Copier(self.generation, env, training.folder, writes, bool(run_folder.read(training.folder)))
        if training.validate and self._tokenizer_name(recipe):
            validation.warm_up(self._asked, user)
        self.tokenizer = self._find_tokenizer(copier, recipe)
        self.recipe, settings = self.plan(choice, nodes, user)
        values = self.check(self.recipe, nodes[0], settings[0])
        # The small one first, so that its mistakes do not wait for the large one.
        splits: list[tuple[Split, str, Sequence[str]]] = [
            ("eval", "--eval-data", training.eval_data),
            ("train", "--data", training.data),
        ]
        for split, flag, given in splits:
            if given and (copied := copier.corpus(split, given, values)):
                checks.refuse_too_few_documents(copied, flag, choice.count)
                self.corpus = copied if split == "train" else None
        if self.corpus and recipes.devices_per_node(settings[0]):
            self.warnings += checks.corpus_warnings(values, self.corpus)

    @property
    def copies(self) -> list[Path]:
        """What the nodes must be able to read in the run's folder."""
        tokenizer = [self.tokenizer.copy] if self.tokenizer and self.tokenizer.copy else []
        return tokenizer + [corpus.folder_of(self.training.folder, "train")] * bool(self.training.data)

    def summary(self, recipe: Recipe) -> list[str]:
        """The lines that name the data and the checkpoints, and say what differs from the user's wishes."""
        values, kind = recipe.effective, recipe.effective["dataset_type"]
        named = [f"{key}={values[key]}" for key in _DATA_OPTIONS.get(kind, ()) if values.get(key)]
        data = " ".join([str(kind), *named])
        if self.training.data:
            data = ", ".join(self.training.data)
            data += (
                f" ({self.corpus.documents:,} documents, {format_size(self.corpus.size)})"
                if self.corpus
                else ""
            )
        lines = [f"Data: {data}"]
        if tokenizer := self.tokenizer:
            lines.append(f"Tokenizer: {tokenizer.name} ({tokenizer.type}, {tokenizer.size:,} ids)")
        if recipe.keeps_checkpoints:
            period = f"every {values['checkpoint_period']} steps, " if "checkpoint_period" in values else ""
            lines.append(f"Checkpoints: {period}in {recipe.checkpoints or values['base_output_directory']}")
        if (step := run_folder.latest_step(recipe.checkpoints)) is not None:
            lines.append(f"Resuming from the checkpoint of step {step}.")
        return [*lines, *recipe.notes]

    def describe(
        self,
        recipe: Recipe,
        nodes: Sequence[Node],
        settings: Sequence[Settings],
        choice: Nodes,
        user: Mapping[str, str],
    ) -> str:
        """For a dry run and launch.txt: each option and each variable, with its source."""
        lines = [f"Model: {recipe.name}, {route(recipe)}", *self.summary(recipe)]
        lines += [f"Warning: {each}" for each in self.warnings]
        lines += ["", "Options, in a copy of that config:" if recipe.route == "primus" else "Options:"]
        ours = {key: (value, recipe.sources[key]) for key, value in recipe.options.items()}
        for key, (value, source) in {**recipe.configured, **ours}.items():
            is_secret = is_secret_name(key) and not str(value).lstrip("-").isdecimal()
            lines.append(f"  {ranks.argument(key, MASK if is_secret else value):<48}  # {source}")
        command = ranks.command(replace(recipe, options={}), self.generation, nodes[0], settings[0])
        command += ["OPTIONS"] * (recipe.route == "direct")
        launch = preview.describe(choice, user, self.generation.record(), nodes, settings, command)
        return console.plain("\n".join([*lines, "", launch]))


def route(recipe: Recipe) -> str:
    if recipe.route == "primus":
        return f"through `primus-cli direct`, with {recipe.config.parent.name}/{recipe.config.name}"
    return f"straight with MaxText ({recipe.reason})"


@contextlib.contextmanager
def prepared(
    generation: Generation, training: Training, choice: Nodes, user: Mapping[str, str]
) -> Iterator[Preparation]:
    """Lock the run's folder, refuse what can be refused, and copy what the ranks will read."""
    run = Preparation(generation, replace(training, folder=training.folder.absolute()), choice, user)
    with RunFolder(run.training.folder).claimed():
        try:
            run.prepare(writes=True)
        finally:
            validation.close()
        run_folder.remember(run.training.folder, generation, run.recipe.checkpoints, run.fixed(run.recipe))
        if training.compilation_cache:
            compilation_cache.trim(training.compilation_cache, user)
        for warning in run.warnings:
            console.warn(warning)
        yield run
