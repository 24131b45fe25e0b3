"""Trains real MaxText on two Slurm nodes twice, once undisturbed and once through three faults, and compares.

Usage: benchmarks/run resilience PREFIX [STEPS [FOLDER]]

PREFIX holds the cpu release. It needs root, and the programs of the tests' cluster. The text is Python's own
help, and the tokenizer GPT-2's. The nodes have no way to the internet.
"""

import json
import math
import os
import pydoc_data.topics
import sys
import tempfile
import time
from pathlib import Path

import cli
from clusters import Lab

# Slurm's defaults would add 120 s to every requeue, and 300 s to the one after the lost node.
SLURM = "AuthInfo=cred_expire=10\nSlurmdTimeout=40\n"
MINUTES = 8


class Job:
    def __init__(self, lab, prefix, name, steps, minutes):
        self.lab, self.folder, self.output = lab, lab.folder / name, lab.folder / f"{name}.out"
        self.checkpoints, self.newest = self.folder / "output/llama2-7b/checkpoints", -1
        script = cli.run(
            *("train", "llama2-7b", "--tiny", f"steps={steps}", f"checkpoint_period={steps // 10}"),
            *("--data", lab.folder / "help.jsonl", "--tokenizer", "openai-community/gpt2"),
            *("--prefix", prefix, "--output", self.folder, "--nodes", 2, "--restarts", 5, "--sbatch"),
            f"--slurm=--partition=all --time={minutes} --output={self.output}",
            env={name: value for name, value in os.environ.items() if name.startswith("HF_")},
            cwd=lab.folder,
        )
        (lab.folder / f"{name}.sh").write_text(script.stdout)
        self.id = lab.shell(f"sbatch --parsable {name}.sh").strip()

    @property
    def attempts(self):
        path = self.folder / "attempts.json"
        return json.loads(path.read_text())["attempts"] if path.exists() else []

    def whole(self):
        return sorted(int(path.name) for path in self.checkpoints.glob("*") if path.name.isdecimal())

    def wait_for(self, condition):
        """All the while, the newest whole checkpoint must never get older."""
        looked = time.monotonic()
        while not condition():
            newest = max(self.whole(), default=-1)
            assert newest >= self.newest, f"the checkpoint of step {self.newest} was lost"
            self.newest = newest
            if time.monotonic() - looked > 5:
                queued, looked = self.lab.shell("squeue --noheader"), time.monotonic()
                assert queued or condition(), f"the job has ended:\n{self.output.read_text()}"
            time.sleep(0.02)

    def wait_for_steps_of(self, number):
        self.wait_for(lambda: len(self.attempts) >= number and self.attempts[number - 1]["first_step_at"])

    def finish(self):
        self.wait_for(lambda: self.attempts and self.attempts[-1]["ending"] == "finished")

    def losses(self):
        """Every loss of every step. A step that was done twice has two."""
        found = {}
        for row in map(json.loads, (self.folder / "metrics.jsonl").read_text().splitlines()):
            if "learning/loss" in row:
                found.setdefault(int(row["step"]), []).append(row["learning/loss"])
        return found


def disturb(job):
    """Returns the time of each fault."""
    lab, times = job.lab, []
    job.wait_for_steps_of(1)
    minutes = math.ceil((time.time() - job.attempts[0]["started"] + 60) / 60)
    lab.shell(f"scontrol update JobId={job.id} TimeLimit={minutes}")
    job.wait_for(lambda: job.attempts[0]["ended"])
    times.append(job.attempts[0]["ended"])
    job.wait_for(lambda: "back in the queue" in job.output.read_text())
    lab.shell(f"scontrol update JobId={job.id} TimeLimit={4 * MINUTES}")

    job.wait_for_steps_of(2)
    victim = lab.trainers()[0]
    job.wait_for(lambda: job.whole()[-1] > job.attempts[1]["resumed_from"])
    job.wait_for(lambda: any(job.checkpoints.glob("*.orbax-checkpoint-tmp/items*/ocdbt*")))
    lab.shell(f"kill -9 {victim}")
    times.append(time.time())
    assert any(job.checkpoints.glob("*.orbax-checkpoint-tmp")), "the kill came after the save"

    job.wait_for_steps_of(3)
    job.wait_for(lambda: job.whole()[-1] > job.attempts[2]["resumed_from"])
    lab.shell(f"ip link set to-{job.attempts[2]['nodes'][1]} down")
    times.append(time.time())
    job.finish()
    return times


def main(prefix, steps=200, folder=None):
    steps, prefix = int(steps), Path(prefix).resolve()
    with tempfile.TemporaryDirectory() as temporary, Lab(Path(folder or temporary), conf=SLURM) as lab:
        rows = (json.dumps({"text": text}) + "\n" for text in pydoc_data.topics.topics.values())
        (lab.folder / "help.jsonl").write_text("".join(rows))
        rough = Job(lab, prefix, "disturbed", steps, MINUTES)
        times = disturb(rough)
        calm = Job(lab, prefix, "undisturbed", steps, 4 * MINUTES)
        calm.finish()

        print("| Fault | Ending | Last step | Resumed from | On | To the next attempt | To its first step |")
        print("|---|---|---|---|---|---|---|")
        faults = ("Time limit", "`kill -9` during a save", "Lost node")
        for fault, at, before, after in zip(faults, times, rough.attempts, rough.attempts[1:], strict=False):
            cells = [
                fault,
                before["ending"],
                before["last_step"],
                after["resumed_from"],
                ", ".join(after["nodes"]),
            ]
            cells += [f"{after[key] - at:.0f} s" for key in ("started", "first_step_at")]
            print(f"| {' | '.join(map(str, cells))} |")
        wanted, got = calm.losses(), rough.losses()
        gap = max(abs(loss - wanted[step][0]) for step, losses in got.items() for loss in losses)
        again = sum(len(losses) - 1 for losses in got.values())
        print(f"\n{len(got)} of {steps} steps logged, {again} done twice. Largest gap in loss: {gap:.2g}.")
        endings = [each["ending"] for each in rough.attempts]
        as_planned = endings == ["time-limit", "killed", "node-lost", "finished"] and len(calm.attempts) == 1
        # When it is told to stop, MaxText trains one more step and saves it, but does not log its loss.
        complete = {*got, rough.attempts[1]["resumed_from"]} == set(range(steps))
        return 0 if as_planned and complete and gap < 1e-4 else 1


if __name__ == "__main__":
    sys.exit(main(*sys.argv[1:]) if sys.argv[1:] else __doc__)
