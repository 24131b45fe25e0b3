"""CVS's life cycle: RDMA, tokenizer, smoke run, each sweep, checkpoints."""

from collections.abc import Callable, Mapping

from rocm_jax_install.base import console
from rocm_jax_install.base.errors import Failure, Interrupted
from rocm_jax_install.bench import checkpoints, gates
from rocm_jax_install.bench.folder import FINISHED
from rocm_jax_install.bench.plan import RDMA_CHECK, TOKENIZER, Launch
from rocm_jax_install.bench.trainer import Trainer
from rocm_jax_install.cluster import hosts
from rocm_jax_install.cluster.session import Session, connect
from rocm_jax_install.host import gpu_models
from rocm_jax_install.report import assess, metrics, outputs, sweeps
from rocm_jax_install.report.assess import Criteria, Evidence
from rocm_jax_install.report.outputs import Outputs
from rocm_jax_install.report.result import Check, Result, RunResult, versions_of
from rocm_jax_install.report.rules import Rules, ScalingBaseline
from rocm_jax_install.report.thresholds import Thresholds

_NOT_REACHED = "the bench ended before it"


class _Stopped(Exception):
    """A time limit or a preemption stopped a run, and would stop the next too."""


class Bench:
    """Runs the stages. The result is written after each, so that an interrupted bench leaves one too."""

    def __init__(self, trainer: Trainer, limits: Thresholds | None, wanted: Outputs) -> None:
        self._trainer, self._limits, self._wanted = trainer, limits, wanted
        self._plan, self._folder = trainer.plan, trainer.folder
        self._kept = {launch.name: run for launch in self._plan.launches if (run := trainer.kept(launch))}
        swept, model = [launch.name for launch in self._plan.sweeps], self._plan.suite.model
        self.result = Result(
            command="bench",
            title=model,
            complete=False,
            thresholds=limits.label if limits else None,
            notes=list(self._plan.notes),
            stages=[
                RunResult(name=name, skipped=_NOT_REACHED) for name in self._plan.stages if name not in swept
            ],
            sweeps=[RunResult(name=name, skipped=_NOT_REACHED, model=model) for name in swept],
            versions=versions_of(trainer.generation.record()),
        )

    def run(self) -> Result:
        way_on = f"Finished runs are kept. To go on, repeat the command with --resume --out {self._folder}"
        outputs.write(self._folder, self.result)
        try:
            if gate := self._failed_gate():
                for run in self.result.runs:
                    run.skipped = run.skipped and f"the {gate} failed"
                self._wanted.add_rows(self._folder, self.result, self.result.sweeps)
            else:
                for launch in self._plan.sweeps:
                    self._sweep(launch)
                if self._plan.checkpoint:
                    self._checkpoints(*self._plan.checkpoint)
            self.result.complete = True
        except _Stopped:
            console.say(way_on)
        except Interrupted:
            console.say(way_on)
            raise
        finally:
            self._trainer.allocation.close()
            outputs.write(self._folder, self.result)
        return self.result

    def _failed_gate(self) -> str | None:
        for name, check in ((RDMA_CHECK, gates.check_rdma), (TOKENIZER, gates.fetch_tokenizer)):
            if name in self._plan.stages and self._gate(name, check).status == "FAIL":
                return name
        if smoke := self._plan.smoke:
            outcome, _ = self._train(smoke)
            if self._keep(self.result.stages, outcome).status != "PASS":
                return smoke.name
        return None

    def _gate(self, name: str, check: Callable[[Trainer, Session], Check]) -> RunResult:
        self._announce(name)
        try:
            launcher = self._trainer.launcher
            with connect(launcher.nodes, launcher.env, self._trainer.generation) as session:
                found = check(self._trainer, session)
        except Failure as failure:
            found = _failed("nodes", failure)
        return self._keep(self.result.stages, RunResult(name=name, checks=[found]))

    def _sweep(self, launch: Launch) -> None:
        outcome, evidence = self._train(launch)
        if evidence:
            gpu, meant = evidence.gpu, gpu_models.by_name(self._plan.suite.gpu or "")
            outcome.precision = evidence.precision(launch.name) or launch.training.precision
            hardware = evidence.hardware(gpu, outcome.precision)
            criteria = Criteria(self._rules_for(launch.name, hardware.nodes), self._limits, gated=True)
            assess.add_metrics(outcome, evidence, hardware, criteria)
            if gpu and meant and gpu != meant:
                outcome.warnings.append(f"the config is for {meant.name}, and this ran on {gpu.name}")
        self._keep(self.result.sweeps, outcome)
        if launch.name not in self._kept:
            self._wanted.add_rows(self._folder, self.result, [outcome])

    def _rules_for(self, name: str, nodes: int | None) -> Rules:
        """With no scaling baseline in a config, the same sweep on fewer nodes in --against serves."""
        rules, earlier = self._plan.suite.rules, self._wanted.earlier
        if not earlier or rules.scaling_baseline.tokens_per_sec_total:
            return rules
        for run in earlier.sweeps:
            total = run.metrics.get(metrics.TOTAL_TOKENS)
            is_same = sweeps.canonical(run.name) == sweeps.canonical(name)
            if is_same and total and run.nodes and run.nodes < (nodes or 0):
                baseline = ScalingBaseline(tokens_per_sec_total=total, num_nodes=run.nodes)
                return rules.model_copy(update={"scaling_baseline": baseline})
        return rules

    def _checkpoints(self, save: Launch, resume: Launch) -> None:
        rule = self._plan.suite.rules.checkpoint_resume
        are_kept = save.name in self._kept and resume.name in self._kept
        if not are_kept:
            # The checkpoint that joined the two is gone, so neither can stand alone.
            self._kept.pop(save.name, None)
            self._kept.pop(resume.name, None)
            self._trainer.set_aside(resume)
        output = checkpoints.SharedOutput(self._trainer)
        try:
            saved, saving = self._train(save, output.options)
            if not saving or saved.status != "PASS":
                self._keep(self.result.stages, saved)
                self._keep(self.result.stages, RunResult(name=resume.name, skipped=f"the {save.name} failed"))
                return
            self._keep_with(saved, checkpoints.save_checks(saving, rule))
            resumed, resuming = self._train(resume, output.options)
            if resuming and resumed.status == "PASS":
                self._keep_with(resumed, checkpoints.resume_checks(saving, resuming, rule))
            else:
                self._keep(self.result.stages, resumed)
        finally:
            if not are_kept:
                output.clean_up(rule)

    def _train(
        self, launch: Launch, extra: Mapping[str, object] | None = None
    ) -> tuple[RunResult, Evidence | None]:
        """Train, unless a run was kept, and say whether it went through. No evidence: it never started."""
        kept = self._kept.get(launch.name)
        self._announce(launch.name, ": kept from the earlier run" if kept else "")
        settings = self._trainer.settings(launch)
        try:
            run = kept or self._trainer.train(launch, extra)
        except Failure as failure:
            return RunResult(name=launch.name, checks=[_failed("training", failure)]), None
        evidence = assess.gather(run, self._plan.suite.rules)
        outcome = assess.health(launch.name, evidence, gated=True)
        outcome.model = self._plan.suite.model
        outcome.log = str(run.latest.logs[0].path.relative_to(self._folder))
        # As in CVS, every node must log its steps. Primus need not show every rank's lines.
        silent = [log for log in run.latest.logs if not log.scan.last_step]
        if silent and outcome.status == "PASS" and (launch.training.direct or self._plan.suite.config):
            detail = f"rank {silent[0].rank} logged no step"
            outcome.checks.append(Check(name="steps on every node", status="FAIL", detail=detail))
        if outcome.status == "PASS" and not kept:
            settings.write(run.path / FINISHED)
        if record := run.latest.record:
            self.result.machine = hosts.fold(record.nodes) or self.result.machine
            self.result.gpu, self.result.architecture = record.gpu, record.architecture
        return outcome, evidence

    def _announce(self, name: str, remark: str = "") -> None:
        stages = self._plan.stages
        console.say(f"[{stages.index(name) + 1}/{len(stages)}] {name}{remark}")

    def _keep_with(self, stage: RunResult, checks: list[Check]) -> None:
        stage.checks += checks
        stage.metrics = {check.name: check.value for check in checks if check.is_of_metric}
        self._keep(self.result.stages, stage)

    def _keep(self, runs: list[RunResult], run: RunResult) -> RunResult:
        runs[[each.name for each in runs].index(run.name)] = run
        console.say(f"{run.name}: {run.status}")
        self._wanted.add_comparison(self.result)
        outputs.write(self._folder, self.result)
        if run.status == "INCOMPLETE":
            raise _Stopped
        return run


def _failed(name: str, failure: Failure) -> Check:
    detail = console.plain("; ".join([failure.summary, *failure.details]))
    return Check(name=name, status="FAIL", detail=detail)
