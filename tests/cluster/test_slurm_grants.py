"""The GPUs and CPUs that real Slurm grants each rank. Nodes have 8 of each, and the login node has no GPU."""

import shlex

import pytest

import cli
from clusters import Lab
from real_rocm.machine import Machine, make_installer, root
from sites import Site
from standins import Server

pytestmark = pytest.mark.slow
NODES = ("--nodes", "2")
WHOLE = [("node1", 8, 8), ("node2", 8, 8)]


@pytest.fixture(scope="module")
def stack(world, tmp_path_factory):
    with Server(world) as server, Site(world, server, tmp_path_factory.mktemp("stack")) as site:
        site.install("maxtext", "jax", "--no-verify")
        yield site


def start_lab(folder, stack, gres, machine=None):
    lab = Lab(folder, gpus=True, gres=gres, machine=machine)
    lab.env |= {"PRIMUS_JAX_BASE": stack.prefix, "NCCL_IB_DISABLE": "1"}
    return lab


@pytest.fixture(scope="module", params=["the host's Slurm", "a current Slurm"])
def lab(request, tmp_path_factory, stack):
    machine = None
    if request.param == "a current Slurm":
        root()
        folder = tmp_path_factory.mktemp("machine")
        make_installer(folder / "installer")
        machine = Machine(folder, folder.parent, folder / "installer")
    with start_lab(tmp_path_factory.mktemp("lab"), stack, "gpu:mi300x", machine) as lab:
        yield lab


def granted(lab):
    """What the steps of the one job since the last call got."""
    grants = lab.take_grants()
    assert len({job for job, *_ in grants}) == 1
    return sorted({grant[1:] for grant in grants})


def run(lab, *options, **more):
    """The grants, once each rank has been seen to be told of that many GPUs."""
    shown = lab.run("run", *NODES, *options, "--", "printenv", "GPUS_PER_NODE", **more).stdout
    grants = granted(lab)
    assert sorted(shown.splitlines()) == [f"[{node}] {gpus}" for node, gpus, _ in grants]
    return grants


@pytest.mark.parametrize(
    ("options", "gpus", "cpus"),
    [
        ([], 8, 8),
        (["--slurm=--mem=100"], 8, 8),
        (["--slurm=--partition=all"], 8, 8),
        (["--slurm=-p all -c 2"], 8, 2),
        (["--slurm=--oversubscribe", "--gpus-per-node=2"], 2, 2),
        (["--slurm=--gres=gpu:mi300x:3 --cpus-per-task=4"], 3, 4),
        (["--slurm=--gpus-per-node 5 -c5"], 5, 5),
    ],
)
def test_outside_an_allocation(lab, options, gpus, cpus):
    assert run(lab, *options) == [("node1", gpus, cpus), ("node2", gpus, cpus)]


@pytest.mark.parametrize(
    ("request_", "gpus", "cpus"),
    [
        ("--exclusive", 8, 8),
        ("--exclusive --cpus-per-task=2", 8, 8),
        ("--gres=gpu:mi300x:4 --cpus-per-task=2", 4, 2),
        ("--gpus-per-node=mi300x:3", 3, 1),
        ("--ntasks-per-node=4 --gpus-per-task=1", 4, 4),
    ],
)
def test_inside_an_allocation(lab, request_, gpus, cpus):
    inside = ["salloc", "--nodes=2", *request_.split()]
    assert run(lab, before=inside) == [("node1", gpus, cpus), ("node2", gpus, cpus)]


def test_an_allocation_without_gpus_is_named_as_the_cause(lab):
    done = lab.run("run", *NODES, "--", "true", before=["salloc", "--nodes=2"])
    assert "holds no GPU" in done.stderr and "--gres=gpu" in done.stderr
    assert granted(lab) == [("node1", 0, 1), ("node2", 0, 1)]


COMMANDS = {
    "run": ["run", *NODES, "true"],
    "train": ["train", "llama2-7b", *NODES, "steps=2"],
    "bench": ["bench", "--model=llama2-7b", "--sweep=BS=1", "--sweep=BS=2", *NODES],
    "doctor": ["doctor", *NODES],
    "verify": ["verify", *NODES],
}
# The stand-in JAX has no backend, and the nodes no driver.
MAY_FAIL = ("doctor", "verify")


@pytest.mark.parametrize("where", ["outside", "inside"])
@pytest.mark.parametrize("command", COMMANDS)
def test_every_command_gets_whole_nodes_in_one_job(lab, command, where):
    before = ["salloc", "--nodes=2", "--exclusive"] * (where == "inside")
    done = lab.run(*COMMANDS[command], before=before, expect=None if command in MAY_FAIL else 0)
    assert granted(lab) == WHOLE
    assert "hide every GPU" not in done.stdout + done.stderr


@pytest.mark.parametrize("command", ["run", "train", "bench"])
def test_a_batch_script_gets_whole_nodes(lab, command):
    first, *rest = COMMANDS[command]
    script = lab.run(first, "--sbatch", "--slurm=--partition all", *rest).stdout
    assert "#SBATCH --gres=gpu:8\n" in script
    (lab.folder / "job.sh").write_text(script)
    lab.shell("sbatch --wait job.sh")
    assert granted(lab) == WHOLE


def test_the_model_of_gpu_is_known_before_the_queue(lab):
    code = (
        f"import os, sys; sys.path.insert(0, '{cli.ROOT}/installer')\n"
        "from rocm_jax_install.cluster.launchers.slurm_request import gpu_model\n"
        "print(gpu_model([], os.environ).name, gpu_model(['--gres=gpu:mi325x:8'], os.environ).name)"
    )
    assert lab.shell(shlex.join([lab.program[0], "-c", code])).split() == ["MI300X", "MI325X"]


@pytest.mark.parametrize(("gres", "gpus"), [("gpu", 8), (None, 0)])
def test_a_cluster_with_untyped_gpus_or_none_that_slurm_knows(tmp_path, stack, gres, gpus):
    with start_lab(tmp_path, stack, gres) as lab:
        done = lab.run("run", *NODES, "--gpus-per-node=4", "--", "printenv", "HIP_VISIBLE_DEVICES")
        assert sorted(done.stdout.splitlines()) == ["[node1] 0,1,2,3", "[node2] 0,1,2,3"]
        assert granted(lab) == [("node1", gpus, 8), ("node2", gpus, 8)]
        assert "holds no GPU" not in done.stderr


def test_a_killed_launcher_gives_its_allocation_back(lab):
    command = shlex.join([*lab.program, "run", *NODES, "sh", "-c", "touch up; sleep 600"])
    lab.shell(f"{command} >/dev/null 2>&1 & until [ -e up ]; do sleep 0.1; done; kill -9 $!")
    lab.shell("timeout 60 sh -c 'while squeue --noheader | grep -q .; do sleep 0.2; done'")
    assert granted(lab)[0] == WHOLE[0]
