"""Slurm: an allocation, and in it one step with one task for each node, which gets all that the job holds."""

import collections
import contextlib
import json
import re
import shlex
import subprocess
import sys
import threading
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import replace

from rocm_jax_install.base import console, process
from rocm_jax_install.base.errors import BadInput, Failure
from rocm_jax_install.cluster import hosts
from rocm_jax_install.cluster.launchers.base import AgentCommand, Launcher, Link

_NO_SLURM = "--nodes N uses Slurm. Without it, name the nodes with --hosts."
# salloc keeps the nodes while this runs, and this ends with its standard input, so even with a killed caller.
_HOLD = "import json, os, sys; print(json.dumps(dict(os.environ)), flush=True); sys.stdin.read()"
# srun would apply the job's way of asking to our step: one task with --gpus-per-task=1 gets one GPU of eight.
_JOB_REQUEST = re.compile(r"SLURM_(GPUS(_PER_\w+)?|GRES|GPU_BIND|TRES_(BIND|PER_TASK)|NTASKS_PER_GPU)")
_GPU_OPTION = re.compile(
    r"-G|--gpus|--ntasks-per-gpu|(--(gres|tres-per-task)=)?(.*,)?(gres[:/])?gpu[:=]|--gres=gpu"
)
_SHARING = ("-c", "--cpus", "-s", "--oversubscribe", "--exclusive=")


def gpu_count(gres: str) -> int:
    """From text such as `gpu:mi300x:8(S:0-1),shard:32`."""
    entries = (entry.split(":") for entry in re.sub(r"\(.*?\)", "", gres).split(","))
    return sum(int(parts[-1]) for parts in entries if parts[0] == "gpu" and parts[-1].isdecimal())


def _value(options: Sequence[str], short: str, long: str) -> str | None:
    """The last value of an option, however it is spelt."""
    found = None
    for word, following in zip(options, [*options[1:], None], strict=False):
        if word in (short, long):
            found = following
        elif word.startswith((f"{long}=", short)):
            found = word.removeprefix(f"{long}=").removeprefix(short)
    return found


class Slurm(Launcher):
    scheduler = "Slurm"

    @property
    def job(self) -> str | None:
        return self.env.get("SLURM_JOB_ID")

    def _has(self, *starts: str) -> bool:
        return any(option.startswith(starts) for option in self.nodes.options)

    @property
    def _user_asks_for_gpus(self) -> bool:
        return any(map(_GPU_OPTION.match, self.nodes.options))

    def _query(self, *command: str) -> list[str]:
        try:
            return process.output_of(command, env=self.env, timeout=60)
        except Failure as failure:
            console.warn(f"Slurm's GPUs are unknown, so none is asked for: {failure.summary}")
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
            yield Slurm(replace(self.nodes, options=()), json.loads(granted))
        finally:
            salloc.stdin.close()
            with contextlib.suppress(subprocess.TimeoutExpired):
                salloc.wait(process.GRACE_SECONDS if granted else 0)
            # SIGTERM makes salloc give up its place in the queue.
            process.stop_group(salloc)

    def preview(self) -> list[list[str]]:
        return [*([] if self.job else [["salloc", *self.allocation_options()]]), self.step_command()]

    def batch_directives(self) -> list[str]:
        if any("\n" in option for option in self.nodes.options):
            raise BadInput("--slurm: a batch script cannot hold an option with a line break")
        # An option and its value may be two words, and belong on one line.
        lines: list[list[str]] = []
        for word in self.allocation_options():
            lines += [[]] * word.startswith("-")
            lines[-1] = [*lines[-1], word]
        return [f"#SBATCH {shlex.join(words)}" for words in lines]

    def chose_gpus(self, seen: Mapping[str, str]) -> bool:
        return bool(seen.get("SLURM_STEP_GPUS") or seen.get("SLURM_JOB_GPUS"))

    def cancel(self, seen: Mapping[str, str]) -> None:
        """While a node is out of reach, srun does not end by itself."""
        if step := seen.get("SLURM_STEP_ID"):
            with contextlib.suppress(Failure):
                process.run(["scancel", f"{self.job}.{step}"], env=self.env, timeout=5)
