"""A stand-in install whose MaxText has the options for checkpoints, and a run on it."""

import json
import os
import re
import shutil

import pytest
import yaml

import cli
import judge
from sites import Running, Site
from standins import Server

BASE = """\
enable_checkpointing: true
checkpoint_period: 10000
max_num_checkpoints_to_keep: None
enable_autocheckpoint: false
"""


@pytest.fixture(scope="session")
def stack(world, tmp_path_factory):
    with Server(world) as server, Site(world, server, tmp_path_factory.mktemp("training")) as site:
        site.install("primus", "jax", "jaxreqs", "--no-verify")
        shutil.copytree(os.path.dirname(yaml.__file__), site.folder / "real/yaml")
        config = site.generation / "Primus/examples/maxtext/configs/MI300X/llama2_7B-pretrain.yaml"
        config.write_text("exp_name: llama2\n")
        with (site.generation / "maxtext/src/maxtext/configs/base.yml").open("a") as file:
            file.write(BASE)
        yield site


@pytest.fixture(scope="session")
def tiny_models(once):
    """A random model of each kind, as transformers saved it. Tests must not change them."""
    return once("tiny-models", lambda folder: judge.run(judge.python(), "tiny_models.py", folder))


class Run:
    def __init__(self, site, folder):
        self.folder, self.prefix = folder / "run", site.prefix
        self.words = ["train", "llama2-7b", "--prefix", site.prefix, "--output", self.folder]
        self.words += ["--env", f"PYTHONPATH={site.folder}/real", "--direct"]

    def through_primus(self):
        """Its shell scripts and its pipe to `tee` must outlast a save."""
        self.words.remove("--direct")

    def __call__(self, *arguments, **options):
        return cli.run(*self.words, *arguments, **options)

    def again(self, *arguments, **options):
        """With nothing but the folder."""
        return cli.run("train", "--output", self.folder, *arguments, **options)

    def start(self, *arguments):
        command = list(map(str, [*cli.PROGRAM, *self.words, *arguments]))
        return Running(command, cli.environment(), self.folder.with_name("started.log"))

    @property
    def attempts(self):
        path = self.folder / "attempts.json"
        return json.loads(path.read_text())["attempts"] if path.exists() else []

    @property
    def endings(self):
        return [each["ending"] for each in self.attempts]

    @property
    def checkpoints(self):
        return self.folder / "output/llama2-7b/checkpoints"

    @property
    def kept(self):
        return sorted(int(path.name) for path in self.checkpoints.iterdir() if path.name.isdecimal())

    @property
    def saved(self):
        return self.kept[-1]

    @property
    def options(self):
        """What the trainer was last given."""
        log = (self.folder / "rank-0.log").read_text()
        return json.loads(re.search("stand-in MaxText: (.*)", log)[1])["options"]

    def trains(self, number):
        """Unlike real ranks, the stand-ins do not wait for each other, so each must have begun."""
        if len(attempts := self.attempts) != number or attempts[-1]["first_step"] is None:
            return False
        return all("completed step" in (self.folder / log).read_text() for log in attempts[-1]["logs"])


@pytest.fixture
def run(stack, tmp_path):
    return Run(stack, tmp_path)
