"""Jobs of several nodes get the fast network or do not start. The NICs are made up."""

import subprocess

import pytest

import cli
from clusters import Lab, with_gpus
from sites import Site
from standins import Server

pytestmark = pytest.mark.slow
INFINIBAND = [("mlx5_0", "ACTIVE", 400)]


@pytest.fixture(scope="module")
def stack(world, tmp_path_factory):
    with Server(world) as server, Site(world, server, tmp_path_factory.mktemp("stack")) as site:
        site.install("maxtext", "jax", "--no-verify")
        yield site


def make_plugin(folder, hip):
    """A library with the interface and the dependencies of aws-ofi-nccl."""
    folder.mkdir()

    def link(name, *needed, source=""):
        command = ["gcc", "-shared", "-xc", "-", "-xnone", "-o", name, f"-Wl,-soname,{name},--no-as-needed"]
        subprocess.run([*command, *needed], input=source, text=True, cwd=folder, check=True)

    needed = ["libfabric.so.1", hip]
    for name in needed:
        link(name)
    link("librccl-net.so", *needed, source="int ncclNetPlugin_v10;")
    (folder / hip).unlink()
    return folder


@pytest.fixture
def plugin(stack, tmp_path):
    return make_plugin(tmp_path / "plugin", min(stack.generation.glob("rocm/lib/libamdhip64.so.*")).name)


@pytest.fixture
def job(stack, tmp_path):
    """One rank of two, on this machine."""

    def job(env, expect=0, **machine):
        words = ["run", "--prefix", stack.prefix, "env"]
        done = cli.run(
            *words, env={"NNODES": 2, **env}, wrapper=with_gpus(tmp_path, **machine), expect=expect
        )
        return done.stderr if expect else dict(line.partition("=")[::2] for line in done.stdout.splitlines())

    return job


def test_under_slurm_each_rank_gets_the_sites_plugin_and_the_users_values_win(stack, plugin, tmp_path):
    with Lab(tmp_path, gpus=True, slingshot=True) as lab:
        env = {"LD_LIBRARY_PATH": plugin, "FI_MR_CACHE_MONITOR": "kdreg2"}
        lines = lab.run("run", "--prefix", stack.prefix, "--nodes=2", "env", env=env).stdout.splitlines()
        refused = lab.run("train", "llama2-7b", "--prefix", stack.prefix, "--nodes=2", expect=3).stderr
    wanted = [f"NCCL_NET_PLUGIN={plugin}/librccl-net.so", "NCCL_NET=AWS Libfabric", "NCCL_CROSS_NIC=1"]
    wanted += ["NCCL_SOCKET_IFNAME=hsn0,hsn1,hsn2,hsn3", "FI_MR_CACHE_MONITOR=kdreg2"]
    assert {f"[node{number}] {each}" for number in (1, 2) for each in wanted} <= set(lines)
    assert not any("FI_CXI_RDZV_PROTO" in line for line in lines)
    assert "has Slingshot, and the job would use TCP" in refused and "rccl_ofi" in refused


def test_sockets_can_be_asked_for_and_one_node_needs_no_plugin(job):
    assert job({"NCCL_NET": "Socket"}, slingshot=True)["NCCL_NET_PLUGIN"] == "none"
    assert "NCCL_NET" not in job({"NNODES": 1}, slingshot=True)


def test_the_other_rendezvous_needs_slurms_option(job, plugin):
    env = {"OLCF_OFI_NCCL_ROOT": plugin.parent, "SLURM_NETWORK": "disable_rdzv_get"}
    plugin.rename(plugin.with_name("lib"))
    assert job(env, slingshot=True)["FI_CXI_RDZV_PROTO"] == "alt_read"


def test_each_way_to_sockets_is_refused_with_its_cause(job, plugin, tmp_path):
    turned_off = {"LD_LIBRARY_PATH": plugin, "NCCL_NET_PLUGIN": "none"}
    assert "NCCL_NET_PLUGIN=none keeps out" in job(turned_off, 3, slingshot=True)
    older = {"LD_LIBRARY_PATH": make_plugin(tmp_path / "older", "libamdhip64.so.5")}
    assert "built for another ROCm: it needs libamdhip64.so.5" in job(older, 3, slingshot=True)
    refused = job({"NCCL_IB_HCA": "bnxt_re0"}, 3, count=4, rdma=INFINIBAND)
    assert "chooses none of its live ports: mlx5_0:1" in refused and "NCCL_NET=Socket" in refused
    assert job({"NCCL_IB_HCA": "bnxt_re0", "NCCL_IB_DISABLE": 1}, count=4, rdma=INFINIBAND)


def test_jax_leaves_a_fifth_of_an_mi300a_to_the_host(job):
    name = "XLA_PYTHON_CLIENT_MEM_FRACTION"
    assert [job({}, model=model)[name] for model in ("MI300A", "MI300X")] == ["0.8", ".9"]
    assert job({name: ".5"}, model="MI300A")[name] == ".5"
