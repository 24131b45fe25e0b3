"""The memory that a recipe's training step takes on each GPU, from XLA's compiler or from the cache."""

import contextlib
import functools
import re
from collections.abc import Mapping
from dataclasses import astuple, dataclass
from pathlib import Path

from rocm_jax_install.base import console, files
from rocm_jax_install.base.errors import Failure, Problem
from rocm_jax_install.cluster import variables
from rocm_jax_install.cluster.facts import fingerprint
from rocm_jax_install.cluster.variables import Settings
from rocm_jax_install.manifests.record import Versioned, read_stored
from rocm_jax_install.state.prefix import Generation
from rocm_jax_install.training import compilation_cache, known_failures, models, primus, validation
from rocm_jax_install.training.helper import IN_VENV
from rocm_jax_install.training.recipe import BATCH, Recipe
from rocm_jax_install.training.validation import Resolved

# Options that change no array of the step, and those that MaxText derives from the batch.
_IRRELEVANT = re.compile(
    r"steps|num_epoch|run_name|base_config|base_output_directory|metrics_file|.*_(dir|path|period|seed)"
    r"|(learning_rate|warmup|eval|grain|hf|dataset|tokenizer|dump|profiler)(_.*)?|.*checkpoint(s_to_keep|ing)?"
    r"|skip_jax_distributed_system|max_segments_per_seq|enable_tensorboard|(global|micro|per_device)_batch_size.*"
)
# Where Primus v26.5, and then its later releases, spell out their XLA_FLAGS.
_PRIMUS_FLAGS = (
    "runner/helpers/hooks/train/pretrain/maxtext/prepare.py",
    "primus/backends/maxtext/env_spec.py",
)


@dataclass(frozen=True)
class Device:
    """A GPU, one of its dies, or a partition."""

    arch: str
    compute_units: int
    gib: int


class Compiled(Versioned):
    """An entry of the cache: one device's memory, or the compiler's error."""

    # The weights, the optimiser and the batch.
    state_gib: float = 0
    total_gib: float = 0
    error: str | None = None


# A launch checks its recipe several times, and the cache may be off.
_answers: dict[str, Compiled | Failure] = {}


def xla_flags(generation: Generation, recipe: Recipe, settings: Settings) -> str:
    """Those that the ranks will have, but without dumps, or autotuning, which needs the GPU."""
    flags = generation.record().variables.get("XLA_FLAGS", "").split()
    if recipe.route == "primus":
        for path in filter(Path.is_file, (generation.path / "Primus" / name for name in _PRIMUS_FLAGS)):
            flags += re.findall(r"--xla_gpu_\w+=[\w']+", path.read_text())
        flags += primus.variables(recipe.config).get("XLA_FLAGS", "").split()
    if "XLA_FLAGS" in settings:
        flags = settings["XLA_FLAGS"].value.split()
    flags += [*known_failures.xla_flags_on_top(generation.record(), settings), "--xla_gpu_autotune_level=0"]
    latest = {flag.partition("=")[0]: flag for flag in flags if "_dump" not in flag.partition("=")[0]}
    return " ".join(latest.values())


def memory_fraction(generation: Generation, settings: Settings) -> str:
    """The share of a GPU's memory that JAX may use, as it was written. The last is JAX's own default."""
    values = generation.record().variables | variables.values(settings)
    return values.get(primus.MEMORY_FRACTION) or "0.75"


@dataclass(frozen=True)
class Step:
    """The training step of a recipe, at any batch size. `asked` is the generation, or a copy of it."""

    generation: Generation
    asked: Generation
    recipe: Recipe
    resolved: Resolved
    settings: Settings
    device: Device
    environ: Mapping[str, str]

    def compile(self, batch: float) -> Compiled:
        """Raises `Failure` if that cannot be done here."""
        request = validation.request_for(self.asked, self.recipe, self.settings, {BATCH: batch})
        request |= {"gpu": astuple(self.device), "xla_flags": self._flags, "base": self.recipe.base}
        key = files.key_of([self._identity, float(batch), request["devices"], request["slices"]])
        if key not in _answers:
            try:
                _answers[key] = self._cached(key) or self._ask(key, request, batch)
            except Problem as problem:
                _answers[key] = Failure(console.plain(problem.summary, self.recipe.secrets))
        if isinstance(answer := _answers[key], Failure):
            raise answer
        return answer

    @functools.cached_property
    def _flags(self) -> str:
        return xla_flags(self.generation, self.recipe, self.settings)

    @functools.cached_property
    def _identity(self) -> object:
        """The options, the GPU, the flags, the packages, and the code: a user may edit MaxText's checkout."""
        values = {key: each for key, each in self.resolved.values.items() if not _IRRELEVANT.fullmatch(key)}
        sources = sorted(models.maxtext_configs(self.generation).parent.rglob("*.py"))
        edits = [(path.name, path.stat().st_mtime_ns) for path in sources]
        hooks = [files.sha256_of(IN_VENV / name) for name in ("compile_step.py", "fused_attention.py")]
        if self.recipe.base:
            hooks += [files.key_of(self.recipe.base), files.sha256_of(IN_VENV / "lora.py")]
        return [values, astuple(self.device), self._flags, fingerprint(self.generation.path), edits, hooks]

    def _entry(self, key: str) -> Path | None:
        folder = compilation_cache.folder_for(self.generation, self.environ)
        return folder / "memory" / f"{key}.json" if folder else None

    def _cached(self, key: str) -> Compiled | None:
        entry = self._entry(key)
        try:
            return read_stored(Compiled, entry) if entry and entry.is_file() else None
        except Problem:
            return None

    def _ask(self, key: str, request: Mapping[str, object], batch: float) -> Compiled:
        compiler = validation.compiler(self.asked, self.environ, self._flags)
        action = f"compiling the step for {self.device.arch} at a batch of {batch:g}"
        with console.step("memory", action) as progress:
            # There is no output worth showing beside the time.
            progress.latest = ""
            reply = compiler.ask(request)
        if "error" in reply:
            reply["error"] = console.plain(reply["error"], self.recipe.secrets)
        compiled = Compiled(**reply)
        if entry := self._entry(key):
            with contextlib.suppress(OSError):
                entry.parent.mkdir(parents=True, exist_ok=True)
                compiled.write(entry)
        return compiled
