"""Trains real MaxText on a lab's Slurm nodes, one of which may have a fault."""

import json

import cli

FAULTS = cli.ROOT / "tests/standins/node_faults"


class FaultyRun:
    def __init__(self, lab, prefix, name="run"):
        self.lab, self.prefix = lab, prefix
        self.folder, self.trigger = lab.folder / name, lab.folder / f"{name}.trigger"

    def start(self, fault, *words, nodes=2, seconds=0):
        """`fault` is NODE:KIND, as in standins/node_faults."""
        variables = {
            "PYTHONPATH": FAULTS,
            "FAULT": fault,
            "FAULT_TRIGGER": self.trigger,
            "FAULT_SECONDS": seconds,
        }
        return self.lab.start(
            *(
                "train",
                "llama2-7b",
                "--tiny",
                "--no-validate",
                "--prefix",
                self.prefix,
                "--output",
                self.folder,
            ),
            *("--nodes", nodes, "--slurm=--partition=all", *words),
            *(f"--env={name}={value}" for name, value in variables.items()),
        )

    @property
    def attempts(self):
        path = self.folder / "attempts.json"
        return json.loads(path.read_text())["attempts"] if path.exists() else []

    @property
    def steps(self):
        log = self.folder / "rank-0.log"
        return log.read_text().count("completed step:") if log.exists() else 0

    @property
    def named(self):
        """The node that the first attempt blames, if it blames one."""
        first = self.attempts[0]
        return None if first["failed_rank"] is None else first["nodes"][first["failed_rank"]]

    def stop_rank(self, rank):
        self.lab.shell(f"kill -STOP {self.lab.trainers()[rank]}")
