"""CVS's life cycle: RDMA, tokenizer, smoke run, each sweep, checkpoints."""

from collections.abc import Callable, Mapping
from dataclasses import replace
from pathlib import Path

from rocm_jax_install.base import console
from rocm_jax_install.base.errors import BadInput, Failure, Interrupted
from rocm_jax_install.bench import assess, checkpoints, metrics, outputs, preparation, sweeps
from rocm_jax_install.bench.attempts import KEPT, Attempt, Trainer, in_one_line
from rocm_jax_install.bench.history import other_ranks
from rocm_jax_install.bench.outputs import Outputs
from rocm_jax_install.bench.plan import RUNS, Launch, Plan
from rocm_jax_install.bench.result import Check, Result, Run
from rocm_jax_install.bench.rules import Rules, ScalingBaseline
from rocm_jax_install.bench.run_log import RunLog
from rocm_jax_install.bench.thresholds import Thresholds
from rocm_jax_install.host import gpu_models
from rocm_jax_install.state.prefix import Generation
from rocm_jax_install.training import launch as launcher

_NOT_REACHED = "the bench ended before it"
_RDMA, _TOKENIZER = "RDMA check", "tokenizer"


def _home(plan: Plan) -> tuple[Path, str]:
    """Where benches of this plan go by default, and how their folders' names start."""
    parent = Path(plan.suite.paths.get("log_dir", "")).expanduser()
    return parent.absolute(), f"bench-{sweeps.slug(plan.suite.model)}"


def choose_folder(plan: Plan, out: Path | None, *, resume: bool) -> Path:
    parent, name = _home(plan)
    if resume:
        found = [out] if out else sorted(parent.glob(f"{name}-{'[0-9]' * 8}-*"))
        found = [folder for folder in found if (folder / RUNS).is_dir()]
        if not found:
            raise BadInput(
                f"There is no bench to resume {f'in {out}' if out else f'under {parent}'}",
                hint="Name its folder with --out, or leave out --resume.",
            )
        return found[-1].absolute()
    if out and ((out / RUNS).exists() or (out / outputs.PAGE).exists()):
        raise BadInput(
            f"{out} holds earlier results", hint="--resume goes on with a bench there. Or name another --out."
        )
    try:
        folder = out or outputs.new_folder(parent, name)
        (folder / RUNS).mkdir(parents=True)
    except OSError as error:
        raise BadInput(
            f"Cannot make {error.filename}: {error.strerror}", hint="Name a folder with --out."
        ) from None
    return folder.absolute()


def stage_names(plan: Plan) -> list[str]:
    gates = [_RDMA] * (plan.nodes.count > 1) + [_TOKENIZER] * bool(plan.tokenizer_folders)
    return gates + [launch.name for launch in plan.launches]


def preview(plan: Plan, generation: Generation, user: Mapping[str, str], out: Path | None) -> dict[str, str]:
    """Each training's name, and what `train --dry-run` would say of it."""
    parent, name = _home(plan)
    folder = out or parent / f"{name}-TIME"
    return {
        each.name: launcher.describe(generation, each.within(folder), plan.nodes, user)
        for each in plan.launches
    }


class Bench:
    """Runs the stages. The result is written after each, so that an interrupted bench leaves one too."""

    def __init__(self, trainer: Trainer, limits: Thresholds | None, wanted: Outputs) -> None:
        self._trainer, self._limits, self._wanted = trainer, limits, wanted
        self._plan, self._folder = trainer.plan, trainer.folder
        self._order = stage_names(self._plan)
        swept = [launch.name for launch in self._plan.sweeps]
        self.result = Result(
            title=self._plan.suite.model,
            created=outputs.now(),
            complete=False,
            thresholds=limits.label if limits else None,
            notes=list(self._plan.notes),
            stages=[Run(name=name, skipped=_NOT_REACHED) for name in self._order if name not in swept],
            sweeps=[Run(name=name, skipped=_NOT_REACHED, model=self._plan.suite.model) for name in swept],
            versions=assess.installed_versions(trainer.generation.record()),
        )

    def run(self) -> Result:
        try:
            if gate := self._failed_gate():
                for run in (*self.result.stages, *self.result.sweeps):
                    run.skipped = run.skipped and f"the {gate} failed"
                self._wanted.add_rows(self._folder, self.result, self.result.sweeps)
            else:
                for launch in self._plan.sweeps:
                    self._sweep(launch)
                if self._plan.checkpoint:
                    self._checkpoints(*self._plan.checkpoint)
            self.result.complete = True
        except Interrupted:
            console.say(
                f"Finished runs are kept. To go on, repeat the command with --resume --out {self._folder}"
            )
            raise
        finally:
            self._trainer.allocation.close()
            outputs.write(self._folder, self.result)
        return self.result

    def _failed_gate(self) -> str | None:
        for name, prepare in ((_RDMA, preparation.check_rdma), (_TOKENIZER, preparation.fetch_tokenizer)):
            if name in self._order and self._prepare(name, prepare).status == "FAIL":
                return name
        if smoke := self._plan.smoke:
            attempt, _ = self._attempt(smoke)
            if self._keep(self.result.stages, self._plain_run(smoke, attempt)[0]).status != "PASS":
                return smoke.name
        return None

    def _announce(self, name: str, remark: str = "") -> None:
        console.say(f"[{self._order.index(name) + 1}/{len(self._order)}] {name}{remark}")

    def _keep(self, runs: list[Run], run: Run) -> Run:
        runs[[each.name for each in runs].index(run.name)] = run
        console.say(f"{run.name}: {run.status}")
        self._wanted.add_comparison(self.result)
        outputs.write(self._folder, self.result)
        return run

    def _prepare(self, name: str, prepare: Callable[[Plan, Generation, Mapping[str, str]], Check]) -> Run:
        self._announce(name)
        try:
            held = self._trainer.held
            check = prepare(replace(self._plan, nodes=held.nodes), self._trainer.generation, held.env)
        except Failure as failure:
            check = Check(name="nodes", status="FAIL", detail=in_one_line(failure))
        return self._keep(self.result.stages, Run(name=name, checks=[check]))

    def _attempt(self, launch: Launch) -> tuple[Attempt, bool]:
        """The attempt, and whether it was made just now."""
        earlier = self._trainer.finished(launch)
        self._announce(launch.name, KEPT if earlier else "")
        return earlier or self._trainer.train(launch), not earlier

    def _read(self, launch: Launch, attempt: Attempt) -> RunLog | None:
        result = self.result
        result.machine = attempt.machine or result.machine
        result.gpu, result.architecture = (
            attempt.gpu or result.gpu,
            attempt.architecture or result.architecture,
        )
        if not attempt.log:
            return None
        first = self._folder / attempt.log
        return RunLog(first, self._plan.suite.rules, other_ranks(first, attempt.nodes), launch.steps)

    def _with_attempt(self, run: Run, attempt: Attempt) -> Run:
        run.model, run.log, run.seconds = self._plan.suite.model, attempt.log, attempt.seconds
        if attempt.failed_log not in (None, attempt.log):
            theirs = RunLog(self._folder / str(attempt.failed_log), self._plan.suite.rules).excerpt
            run.excerpt = f"==> {attempt.failed_log} <==\n{theirs}\n\n==> {attempt.log} <==\n{run.excerpt}"
        return run

    def _plain_run(self, launch: Launch, attempt: Attempt) -> tuple[Run, RunLog | None]:
        """A run that only has to go through."""
        log, run = (
            self._read(launch, attempt),
            Run(name=launch.name, nodes=attempt.nodes, devices=attempt.devices),
        )
        if log:
            run.checks, run.steps, run.excerpt = (
                assess.health(log, attempt.failure),
                log.series.count,
                log.excerpt,
            )
            assess.add_findings(run, log)
        else:
            run.checks = [Check(name="training", status="FAIL", detail=attempt.failure or "")]
        return self._with_attempt(run, attempt), log

    def _sweep(self, launch: Launch) -> None:
        attempt, fresh = self._attempt(launch)
        log = self._read(launch, attempt)
        if log:
            precision = (
                log.shape.precision or launch.training.precision or sweeps.label(launch.name).precision
            )
            gpu = gpu_models.by_name(attempt.gpu or "")
            peak = assess.peak_tflops(gpu, precision)
            logged = log.whole_setting("Num_devices")
            hardware = metrics.Hardware(
                attempt.nodes, logged or attempt.devices, peak and peak * attempt.share_of_gpu
            )
            rules = self._rules_for(launch.name, attempt)
            run = assess.assess(launch.name, log, rules, hardware, self._limits, failure=attempt.failure)
            run.precision = precision
            if logged and attempt.devices and logged != attempt.devices:
                detail = "JAX did not get the devices that the nodes were to give"
                run.checks.insert(
                    1,
                    Check(
                        name="devices",
                        status="FAIL",
                        value=logged,
                        expected=str(attempt.devices),
                        detail=detail,
                    ),
                )
            meant = gpu_models.by_name(self._plan.suite.gpu or "")
            if gpu and meant and gpu != meant:
                run.warnings.append(f"the config is for {meant.name}, and this ran on {gpu.name}")
            run = self._with_attempt(run, attempt)
        else:
            run, _ = self._plain_run(launch, attempt)
        self._keep(self.result.sweeps, run)
        if fresh:
            self._wanted.add_rows(self._folder, self.result, [run])

    def _rules_for(self, name: str, attempt: Attempt) -> Rules:
        """With no scaling baseline in a config, the same sweep on fewer nodes in --against serves."""
        rules, earlier = self._plan.suite.rules, self._wanted.earlier
        for run in earlier.sweeps if earlier and not rules.scaling_baseline.tokens_per_sec_total else []:
            total, same = (
                run.metrics.get(metrics.TOTAL_TOKENS),
                sweeps.canonical(run.name) == sweeps.canonical(name),
            )
            if same and total and run.nodes and run.nodes < (attempt.nodes or 0):
                baseline = ScalingBaseline(tokens_per_sec_total=total, num_nodes=run.nodes)
                return rules.model_copy(update={"scaling_baseline": baseline})
        return rules

    def _checkpoints(self, save: Launch, resume: Launch) -> None:
        rule, stages = self._plan.suite.rules.checkpoint_resume, self.result.stages
        saved, resumed = checkpoints.save_and_resume(self._trainer, save, resume, self._announce)
        run, log = self._plain_run(save, saved)
        if log and not saved.failure:
            run.checks += checkpoints.save_checks(log, rule)
        self._keep(stages, _with_metrics(run))
        if resumed is None:
            self._keep(stages, Run(name=resume.name, skipped=f"the {save.name} failed"))
            return
        run, log = self._plain_run(resume, resumed)
        if log and saved.log and not resumed.failure:
            run.checks += checkpoints.resume_checks(self._folder / saved.log, log, rule)
        self._keep(stages, _with_metrics(run))


def _with_metrics(run: Run) -> Run:
    run.metrics = {check.name: check.value for check in run.checks if check.name.startswith("training.")}
    return run
