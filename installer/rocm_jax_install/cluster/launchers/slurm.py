"""Slurm: an allocation, and in it one step with one task for each node, which gets all that the job holds."""

import collections
import contextlib
import json
import re
import shlex
import shutil
import signal
import subprocess
import sys
import threading
import time
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, replace

from rocm_jax_install.base import console, process
from rocm_jax_install.base.errors import BadInput, Failure
from rocm_jax_install.cluster import hosts
from rocm_jax_install.cluster.launchers.base import AgentCommand, Interruption, Launcher, Link

_NO_SLURM = "--nodes N uses Slurm. Without it, name the nodes with --hosts."
# salloc keeps the nodes while this runs, and this ends with its standard input, so even with a killed caller.
_HOLD = "import json, os, sys; print(json.dumps(dict(os.environ)), flush=True); sys.stdin.read()"
# srun would apply the job's way of asking to our step: one task with --gpus-per-task=1 gets one GPU of eight.
_JOB_REQUEST = re.compile(r"SLURM_(GPUS(_PER_\w+)?|GRES|GPU_BIND|TRES_(BIND|PER_TASK)|NTASKS_PER_GPU)")
_GPU_OPTION = re.compile(
    r"-G|--gpus|--ntasks-per-gpu|(--(gres|tres-per-task)=)?(.*,)?(gres[:/])?gpu[:=]|--gres=gpu"
)
_SHARING = ("-c", "--cpus", "-s", "--oversubscribe", "--exclusive=")
_JOB_FIELDS = (
    *("JobState", "Reason", "BatchFlag", "Restarts", "PreemptTime", "RunTime", "TimeLimit", "Partition"),
    *("ReqNodeList", "ExcNodeList", "NodeList"),
)
_PROBE_SECONDS = 6
_USABLE_STATES = ("idle", "mixed", "allocated", "completing", "planned")


def gpu_count(gres: str) -> int:
    """From text such as `gpu:mi300x:8(S:0-1),shard:32`."""
    entries = (entry.split(":") for entry in re.sub(r"\(.*?\)", "", gres).split(","))
    return sum(int(parts[-1]) for parts in entries if parts[0] == "gpu" and parts[-1].isdecimal())


def _seconds(text: str) -> int | None:
    """From [DAYS-]HH:MM:SS. None for words such as UNLIMITED."""
    if not (parts := re.fullmatch(r"(?:(\d+)-)?(\d+):(\d+):(\d+)", text)):
        return None
    return sum(int(part) * unit for part, unit in zip(parts.groups("0"), (86400, 3600, 60, 1), strict=True))


def _value(options: Sequence[str], short: str, long: str) -> str | None:
    """The last value of an option, however it is spelt."""
    found = None
    for word, following in zip(options, [*options[1:], None], strict=False):
        if word in (short, long):
            found = following
        elif word.startswith((f"{long}=", short)):
            found = word.removeprefix(f"{long}=").removeprefix(short)
    return found


@dataclass(frozen=True)
class Slurm(Launcher):
    # Whether we asked for the allocation, and so can ask for another.
    own_job: bool = False

    scheduler = "Slurm"

    @property
    def job(self) -> str | None:
        return self.env.get("SLURM_JOB_ID")

    def _has(self, *starts: str) -> bool:
        return any(option.startswith(starts) for option in self.nodes.options)

    @property
    def _user_asks_for_gpus(self) -> bool:
        return any(map(_GPU_OPTION.match, self.nodes.options))

    def _query(
        self, *command: str, otherwise: str = "Slurm's GPUs are unknown, so none is asked for"
    ) -> list[str]:
        try:
            return process.output_of(command, env=self.env, timeout=60)
        except Failure as failure:
            console.warn(f"{otherwise}: {failure.summary}")
            return []

    def _usual_node(self) -> tuple[int, int]:
        """The GPUs and CPUs of the commonest kind of node that the request allows. GPU nodes come first."""
        options = self.nodes.options
        named = self.env.get("SALLOC_PARTITION") or self.env.get("SBATCH_PARTITION")
        partition, listed = _value(options, "-p", "--partition") or named, _value(options, "-w", "--nodelist")
        features = set(re.findall(r"[A-Za-z][\w.-]*", _value(options, "-C", "--constraint") or ""))
        limits = [f"--partition={partition}"] * bool(partition)
        limits += [f"--nodes={listed}"] * bool(listed and "/" not in listed)
        lines = self._query("sinfo", "--noheader", "--Node", "--format=%P|%f|%c|%G", *limits)
        rows = [row for line in lines if len(row := line.split("|")) == 4]
        rows = [row for row in rows if row[0].endswith("*") and not partition] or rows
        rows = [row for row in rows if features.intersection(row[1].split(","))] or rows
        kinds = collections.Counter((gpu_count(gres), int(cpus)) for _, _, cpus, gres in rows)
        return max(kinds, key=lambda kind: (kind[0] > 0, kinds[kind], kind), default=(0, 0))

    def allocation_options(self) -> list[str]:
        """Whole nodes with their GPUs, unless the user's options share them. Slurm's default is one CPU."""
        nodes, shared, own = self.nodes, self._has(*_SHARING), list(self.nodes.options)
        options = ["--job-name=rocm-jax", f"--nodes={nodes.count}", "--ntasks-per-node=1"]
        options += ["--exclusive"] * (not shared) + ["--mem=0"] * (not shared and not self._has("--mem"))
        wants_gpus = (nodes.needs_gpus or bool(nodes.gpus_per_node)) and not self._user_asks_for_gpus
        lacks_cpus = shared and not self._has("-c", "--cpus")
        gpus, cpus = self._usual_node() if wants_gpus or lacks_cpus else (0, 0)
        count = gpus and (nodes.gpus_per_node or gpus)
        if lacks_cpus and cpus:
            options.append(f"--cpus-per-task={max(1, cpus * min(count, gpus) // gpus) if gpus else cpus}")
        if wants_gpus and count:
            # Only the last --gres counts, so the user's other resources go into ours.
            own.append(",".join(filter(None, [f"--gres=gpu:{count}", _value(own, "--gres=", "--gres")])))
        return [*options, *own]

    def _held_gpus(self) -> int:
        """On the node that has fewest, as a step gets the same number on each."""
        shown = "\n".join(self._query("scontrol", "--details", "show", "job", str(self.job)))
        counts = [gpu_count(gres) for gres in re.findall(r"^\s+Nodes=.* GRES(?:_IDX)?=(\S*)", shown, re.M)]
        if len(set(counts)) > 1:
            console.warn(
                f"Job {self.job} has {min(counts)} to {max(counts)} GPUs a node; each rank gets the least"
            )
        if counts and not any(counts) and self.nodes.needs_gpus and (usual := self._usual_node()[0]):
            console.warn(f"Job {self.job} holds no GPU. Ask for them with the allocation: --gres=gpu:{usual}")
        return min(counts, default=0)

    def step_command(self) -> list[str]:
        count, granted = self.nodes.count, self.env.get("SLURM_JOB_NUM_NODES", "")
        if self.job and granted.isdecimal() and int(granted) < count:
            raise BadInput(f"--nodes asks for {count} nodes, and this Slurm allocation has {granted}")
        # Without --whole the step gets one CPU, and without --gres none of an exclusive job's GPUs.
        srun = [
            "srun",
            f"--nodes={count}",
            f"--ntasks={count}",
            "--ntasks-per-node=1",
            "--overlap",
            "--whole",
        ]
        srun += ["--cpu-bind=none", "--export=ALL", "--input=all", "--kill-on-bad-exit=0", "--wait=0"]
        if not self.job:
            return srun
        gpus = 0 if self._user_asks_for_gpus else self._held_gpus()
        return [*srun, *[f"--gres=gpu:{gpus}"] * bool(gpus), *self.nodes.options]

    def links(self, agent: AgentCommand) -> list[Link]:
        self.require("srun", _NO_SLURM)
        command = self.step_command()
        explicit = any(map(_GPU_OPTION.match, command))
        env = {
            name: text for name, text in self.env.items() if not (explicit and _JOB_REQUEST.fullmatch(name))
        }
        return [Link([*command, *agent("SLURM_PROCID")], range(self.nodes.count), env)]

    def names(self, seen: Mapping[str, str]) -> list[str]:
        variable = "SLURM_JOB_NODELIST" if seen is self.env else "SLURM_STEP_NODELIST"
        return hosts.expand(seen.get(variable, ""), variable)[: self.nodes.count]

    @contextlib.contextmanager
    def allocate(self) -> Iterator[Launcher]:
        if self.job:
            yield self
            return
        self.require("srun", _NO_SLURM)
        command = ["salloc", *self.allocation_options(), sys.executable, "-ISc", _HOLD]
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
        return [*([] if self.job else [["salloc", *self.allocation_options()]]), self.step_command()]

    def batch_directives(self, *, requeues: bool = False) -> list[str]:
        if any("\n" in option for option in self.nodes.options):
            raise BadInput("--slurm: a batch script cannot hold an option with a line break")
        # An option and its value may be two words, and belong on one line.
        lines: list[list[str]] = []
        for word in self.allocation_options():
            lines += [[]] * word.startswith("-")
            lines[-1] = [*lines[-1], word]
        # A requeued job would empty its output file. The user's own options come later, and win.
        return [
            f"#SBATCH {shlex.join(words)}"
            for words in [["--requeue"], ["--open-mode=append"]] * requeues + lines
        ]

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
        return None if self.job or self._user_asks_for_gpus else self._usual_node()[0] or None

    def _job_fields(self) -> dict[str, str]:
        """What `scontrol show job` says. A field that is unset or unknown is empty."""
        unknown = f"The state of job {self.job} is unknown"
        shown = "\n".join(self._query("scontrol", "show", "job", str(self.job), otherwise=unknown))
        found = {name: re.search(rf"\s{name}=(\S*)", shown) for name in _JOB_FIELDS}
        return {
            name: each[1] if each and each[1] not in ("None", "(null)") else ""
            for name, each in found.items()
        }

    @property
    def _restart_count(self) -> str:
        return self.env.get("SLURM_RESTART_COUNT") or "0"

    @property
    def requeued(self) -> bool:
        return self._restart_count != "0"

    def _was_requeued_since(self, job: Mapping[str, str]) -> bool:
        return job["Restarts"] not in ("", self._restart_count)

    def seconds_left(self) -> float | None:
        job = self._job_fields()
        limit, used = _seconds(job["TimeLimit"]), _seconds(job["RunTime"])
        return None if limit is None or used is None else limit - used

    def interruption(self) -> Interruption | None:
        # While any of our processes lives the state is COMPLETING, so the other fields must tell.
        job = self._job_fields()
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
        job = self._job_fields()
        listed = {name: hosts.expand(job[name], name) for name in job if name.endswith("NodeList")}
        # Somebody else's interactive allocation cannot be renewed.
        if node in listed["ReqNodeList"] or not (self.own_job or job["BatchFlag"] not in ("", "0")):
            return False
        command = ("sinfo", "--noheader", "--Node", f"--partition={job['Partition']}", "--format=%N|%T|%G")
        lines = self._query(*command, otherwise="Slurm's other nodes are unknown")
        rows = {row[0]: row for line in lines if len(row := line.split("|")) == 3}
        wanted = gpu_count(rows[node][2]) if node in rows else 0
        # The * of a node that does not answer stays. Other marks are for power saving and the like.
        usable = {
            name
            for name, state, gres in rows.values()
            if state.rstrip("~#%+-") in _USABLE_STATES and gpu_count(gres) >= wanted
        }
        return len(usable - {node, *listed["ExcNodeList"]}) >= self.nodes.count

    def _wait_while_unreachable(self, node: str) -> None:
        """Until the node answers Slurm, or Slurm gives it up and requeues the job by itself.

        A job that we requeue sooner cannot start sooner, as it is completing on that node until then.
        Slurm 22.05 then also skips part of the requeue, and can hold the job with BadConstraints.
        """
        shown = "\n".join(self._query("scontrol", "show", "config", otherwise="SlurmdTimeout is unknown"))
        timeout = re.search(r"^SlurmdTimeout\s*= (\d+)", shown, re.M)
        deadline = time.monotonic() + 2 * int(timeout[1] if timeout else 0)
        probe = ["srun", "--nodes=1", "--ntasks=1", "--overlap", "--gres=none", f"--nodelist={node}", "true"]
        env = {name: text for name, text in self.env.items() if not _JOB_REQUEST.fullmatch(name)}
        if process.run(probe, env=env, timeout=_PROBE_SECONDS, check=False).returncode:
            console.say(f"Waiting for Slurm to give up on {node}.")
            while time.monotonic() < deadline and not self.interruption():
                time.sleep(_PROBE_SECONDS / 2)

    def resubmit(self, suspect: str | None, *, exclude: bool) -> Launcher | None:
        avoid = suspect if exclude else None
        if not self.job:
            # Only the last --exclude counts.
            earlier = _value(self.nodes.options, "-x", "--exclude")
            exclusion = [f"--exclude={','.join(filter(None, [earlier, avoid]))}"] * bool(avoid)
            return Slurm(replace(self.nodes, options=[*self.nodes.options, *exclusion]), self.env)
        job = self._job_fields()
        if job["BatchFlag"] == "0":
            raise Failure(
                f"Job {self.job} is interactive, and Slurm requeues only batch jobs",
                hint="Run the same command outside the allocation, or submit the script of --sbatch.",
            )
        # Requeueing sends SIGTERM to the job that asks for it, and we have more to do.
        signal.signal(signal.SIGTERM, signal.SIG_IGN)
        if suspect:
            self._wait_while_unreachable(suspect)
            job = self._job_fields()
        if not self._was_requeued_since(job):
            if self.interruption() == "stopped":
                raise Failure(f"Job {self.job} was cancelled")
            process.run(["scontrol", "requeue", self.job], env=self.env, timeout=60)
        if avoid:
            # Slurm takes this only from a job that is pending again.
            excluded = ",".join(filter(None, [job["ExcNodeList"], avoid]))
            update = ("scontrol", "update", f"JobId={self.job}", f"ExcNodeList={excluded}")
            self._query(*update, otherwise=f"The job may get {avoid} again")
        return None
