"""Slurm: an allocation, and in it one step with one task for each node, which gets all that the job holds."""

import collections
import contextlib
import json
import re
import shutil
import signal
import subprocess
import sys
import threading
import time
from collections.abc import Iterator, Mapping
from dataclasses import dataclass, replace

from rocm_jax_install.base import console, process
from rocm_jax_install.base.errors import BadInput, Failure
from rocm_jax_install.cluster import hosts
from rocm_jax_install.cluster.launchers import slurm_queries, slurm_request
from rocm_jax_install.cluster.launchers.base import AgentCommand, Interruption, Launcher, Link
from rocm_jax_install.cluster.launchers.slurm_queries import JobStatus
from rocm_jax_install.cluster.launchers.slurm_request import asks_for_gpus
from rocm_jax_install.host.gpu_models import GpuModel

_NO_SLURM = "--nodes N uses Slurm. Without it, name the nodes with --hosts."
# salloc keeps the nodes while this runs, and this ends with its standard input, so even with a killed caller.
_KEEP_ALLOCATION = "import json, os, sys; print(json.dumps(dict(os.environ)), flush=True); sys.stdin.read()"
# srun would apply the job's way of asking to our step: one task with --gpus-per-task=1 gets one GPU of eight.
_JOB_REQUEST = re.compile(r"SLURM_(GPUS(_PER_\w+)?|GRES|GPU_BIND|TRES_(BIND|PER_TASK)|NTASKS_PER_GPU)")
_PROBE_SECONDS = 6
# From 23.11, srun ignores --whole if it inherits a number of CPUs for each task.
_CPUS_PER_TASK = ("SLURM_CPUS_PER_TASK", "SRUN_CPUS_PER_TASK")


def _without_cpus_per_task(env: Mapping[str, str]) -> dict[str, str]:
    kept = {name: text for name, text in env.items() if name not in _CPUS_PER_TASK}
    resources = kept.pop("SLURM_TRES_PER_TASK", "").split(",")
    if others := [each for each in resources if each and not re.match("cpu[:=]", each)]:
        kept["SLURM_TRES_PER_TASK"] = ",".join(others)
    return kept


def _without_job_request(env: Mapping[str, str]) -> dict[str, str]:
    return {name: text for name, text in env.items() if not _JOB_REQUEST.fullmatch(name)}


@dataclass(frozen=True)
class Slurm(Launcher):
    # Whether we asked for the allocation, and so can ask for another.
    own_job: bool = False

    scheduler = "Slurm"

    @property
    def job(self) -> str | None:
        return self.env.get("SLURM_JOB_ID")

    def _allocation_command(self) -> list[str]:
        return ["salloc", *slurm_request.allocation_options(self.nodes, self.env)]

    def _usual_gpus(self) -> int:
        return slurm_request.usual_node(self.nodes.options, self.env)[0]

    def _granted_gpus(self, job: str) -> int:
        """On the node that has fewest, as a step gets the same number on each."""
        counts = slurm_queries.granted_gpus(job, self.env)
        if len(set(counts)) > 1:
            console.warn(
                f"Job {job} has {min(counts)} to {max(counts)} GPUs a node; each rank gets the least"
            )
        if counts and not any(counts) and self.nodes.needs_gpus and (usual := self._usual_gpus()):
            console.warn(f"Job {job} holds no GPU. Ask for them with the allocation: --gres=gpu:{usual}")
        return min(counts, default=0)

    def _step_command(self) -> list[str]:
        count, granted = self.nodes.count, self.env.get("SLURM_JOB_NUM_NODES", "")
        if self.job and granted.isdecimal() and int(granted) < count:
            raise BadInput(f"--nodes asks for {count} nodes, and this Slurm allocation has {granted}")
        # Without --whole the step gets one CPU, and without --gres none of an exclusive job's GPUs.
        srun = ["srun", f"--nodes={count}", f"--ntasks={count}", "--ntasks-per-node=1"]
        srun += ["--overlap", "--whole", "--cpu-bind=none", "--export=ALL", "--input=all"]
        srun += ["--kill-on-bad-exit=0", "--wait=0"]
        if not self.job:
            return srun
        if not asks_for_gpus(self.nodes.options) and (gpus := self._granted_gpus(self.job)):
            srun.append(f"--gres=gpu:{gpus}")
        return [*srun, *self.nodes.options]

    def links(self, agent: AgentCommand) -> list[Link]:
        self.require("srun", _NO_SLURM)
        command = self._step_command()
        env = _without_job_request(self.env) if asks_for_gpus(command) else self.env
        return [
            Link([*command, *agent("SLURM_PROCID")], range(self.nodes.count), _without_cpus_per_task(env))
        ]

    def names(self, seen: Mapping[str, str]) -> list[str]:
        variable = "SLURM_JOB_NODELIST" if seen is self.env else "SLURM_STEP_NODELIST"
        return hosts.expand(seen.get(variable, ""), variable)[: self.nodes.count]

    @contextlib.contextmanager
    def allocate(self) -> Iterator[Launcher]:
        if self.job:
            yield self
            return
        self.require("srun", _NO_SLURM)
        command = [*self._allocation_command(), sys.executable, "-ISc", _KEEP_ALLOCATION]
        pipe, said = subprocess.PIPE, collections.deque[str](maxlen=3)
        # In a session of its own, so that Ctrl-C reaches only us and we can stop the ranks in good order.
        salloc = subprocess.Popen(
            command, env=self.env, stdin=pipe, stdout=pipe, stderr=pipe, text=True, start_new_session=True
        )
        assert salloc.stdin and salloc.stdout

        def relay() -> None:
            for line in salloc.stderr or ():
                said.append(line.strip())
                if salloc.stdin and not salloc.stdin.closed:
                    console.say(line.rstrip())

        relaying = threading.Thread(target=relay, daemon=True)
        relaying.start()
        granted = None
        try:
            if not (granted := next((line for line in salloc.stdout if line.startswith("{")), None)):
                relaying.join(process.GRACE_SECONDS)
                raise Failure("Slurm did not start the job", details=list(said))
            yield Slurm(replace(self.nodes, options=()), json.loads(granted), own_job=True)
        finally:
            salloc.stdin.close()
            with contextlib.suppress(subprocess.TimeoutExpired):
                salloc.wait(process.GRACE_SECONDS if granted else 0)
            # SIGTERM makes salloc give up its place in the queue.
            process.stop_group(salloc)

    def preview(self) -> list[list[str]]:
        if self.job:
            return [self._step_command()]
        return [self._allocation_command(), self._step_command()]

    def batch_directives(self, *, requeues: bool = False) -> list[str]:
        return slurm_request.batch_directives(self.nodes, self.env, requeues=requeues)

    def chose_gpus(self, seen: Mapping[str, str]) -> bool:
        return bool(seen.get("SLURM_STEP_GPUS") or seen.get("SLURM_JOB_GPUS"))

    def cancel(self, seen: Mapping[str, str]) -> None:
        """While a node is out of reach, srun does not end by itself."""
        if step := seen.get("SLURM_STEP_ID"):
            with contextlib.suppress(Failure):
                process.run(["scancel", f"{self.job}.{step}"], env=self.env, timeout=5)

    def expected_gpus(self) -> int | None:
        if self.nodes.gpus_per_node or not shutil.which("sinfo", path=self.env.get("PATH")):
            return self.nodes.gpus_per_node
        # Inside an allocation there is no queue to save, and the nodes will soon tell.
        if self.job or asks_for_gpus(self.nodes.options):
            return None
        return self._usual_gpus() or None

    def expected_gpu_model(self) -> GpuModel | None:
        if self.job or not shutil.which("sinfo", path=self.env.get("PATH")):
            return None
        return slurm_request.gpu_model(self.nodes.options, self.env)

    @property
    def has_queue(self) -> bool:
        return not self.job

    def _status(self) -> JobStatus:
        return slurm_queries.job_status(str(self.job), self.env)

    @property
    def _restart_count(self) -> str:
        return self.env.get("SLURM_RESTART_COUNT") or "0"

    @property
    def requeued(self) -> bool:
        return self._restart_count != "0"

    def _was_requeued_since(self, job: JobStatus) -> bool:
        return job["Restarts"] not in ("", self._restart_count)

    def seconds_left(self) -> float | None:
        job = self._status()
        limit, used = job.seconds("TimeLimit"), job.seconds("RunTime")
        return None if limit is None or used is None else limit - used

    def interruption(self) -> Interruption | None:
        # While any of our processes lives the state is COMPLETING, so the other fields must tell.
        job = self._status()
        if job["JobState"] == "TIMEOUT" or job["Reason"] == "TimeLimit":
            return "time-limit"
        if job["JobState"] == "NODE_FAIL" or job["Reason"] == "NodeDown":
            return "node-lost"
        if job["JobState"] == "CANCELLED":
            return "stopped"
        if job["PreemptTime"] or job["JobState"] == "PREEMPTED" or self._was_requeued_since(job):
            return "preempted"
        return None if job["JobState"] in ("", "RUNNING", "SUSPENDED") else "stopped"

    def has_spare_for(self, node: str) -> bool:
        job = self._status()
        # Somebody else's interactive allocation cannot be renewed.
        is_renewable = self.own_job or job["BatchFlag"] not in ("", "0")
        if not is_renewable or node in job.nodes("ReqNodeList"):
            return False
        substitutes = slurm_queries.substitutes_for(node, job["Partition"], self.env)
        return len(substitutes.difference(job.nodes("ExcNodeList"))) >= self.nodes.count

    def _wait_while_unreachable(self, node: str) -> None:
        """Until the node answers Slurm, or Slurm gives it up and requeues the job by itself.

        A job that we requeue sooner cannot start sooner, as it is completing on that node until then.
        Slurm 22.05 then also skips part of the requeue, and can hold the job with BadConstraints.
        """
        deadline = time.monotonic() + 2 * slurm_queries.slurmd_timeout(self.env)
        probe = ["srun", "--nodes=1", "--ntasks=1", "--overlap", "--gres=none", f"--nodelist={node}", "true"]
        env = _without_job_request(self.env)
        if process.run(probe, env=env, timeout=_PROBE_SECONDS, check=False).returncode:
            console.say(f"Waiting for Slurm to give up on {node}.")
            while time.monotonic() < deadline and not self.interruption():
                time.sleep(_PROBE_SECONDS / 2)

    def resubmit(self, suspect: str | None, *, exclude: bool) -> Launcher | None:
        avoid = suspect if exclude else None
        if not self.job:
            options = slurm_request.excluding(self.nodes.options, avoid) if avoid else self.nodes.options
            return Slurm(replace(self.nodes, options=options), self.env)
        job = self._status()
        if job["BatchFlag"] == "0":
            raise Failure(
                f"Job {self.job} is interactive, and Slurm requeues only batch jobs",
                hint="Run the same command outside the allocation, or submit the script of --sbatch.",
            )
        # Requeueing sends SIGTERM to the job that asks for it, and we have more to do.
        signal.signal(signal.SIGTERM, signal.SIG_IGN)
        if suspect:
            self._wait_while_unreachable(suspect)
            job = self._status()
        if not self._was_requeued_since(job):
            if self.interruption() == "stopped":
                raise Failure(f"Job {self.job} was cancelled")
            process.run(["scontrol", "requeue", self.job], env=self.env, timeout=60)
        if avoid:
            # Slurm takes this only from a job that is pending again.
            excluded = ",".join(filter(None, [job["ExcNodeList"], avoid]))
            update = ("scontrol", "update", f"JobId={self.job}", f"ExcNodeList={excluded}")
            slurm_queries.query(update, self.env, f"The job may get {avoid} again")
        return None
