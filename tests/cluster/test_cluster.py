"""Real Slurm and real sshd, on nodes that each have a network namespace."""

import json
import os
import signal
import sys

import pytest

import cli
from clusters import Lab, launcher_of
from compat.samples import SAMPLES
from sites import Site, wait_for
from standins import Server

pytestmark = pytest.mark.xdist_group("cpu")
both = pytest.mark.parametrize("engine", ["slurm", "ssh"])
ODD = [
    "",
    " two  words ",
    "a'b\"c",
    "$HOME `id` $(id)",
    "line\nbreak",
    "*",
    "é☃",
    "--nodes",
    "\\",
    "x" * 5000,
]
# A daemon and a process that ignores SIGTERM are the hardest to end.
STUBBORN = "setsid sleep 600 & (trap '' TERM INT; sleep 600) & echo ready$NODE_RANK; "


@pytest.fixture(scope="module")
def lab(tmp_path_factory, cpu_prefix):
    with Lab(tmp_path_factory.mktemp("lab")) as lab:
        lab.env["PRIMUS_JAX_BASE"] = cpu_prefix
        yield lab


def by_node(output):
    pairs = (line.partition("] ") for line in output.splitlines())
    return {name[1:]: json.loads(text) for name, _, text in pairs}


def start_stubborn(lab, engine, script="wait", **options):
    running = lab.start("run", *lab.engines[engine], "--", "sh", "-c", STUBBORN + script, **options)
    running.wait_for(lambda: "ready0" in running.output and "ready1" in running.output)
    return running


@both
def test_each_node_gets_its_place_and_the_arguments_unchanged(lab, engine, cpu_prefix):
    show = "import json, os, sys; print(json.dumps({**os.environ, 'argv': sys.argv[1:], 'venv': sys.prefix}))"
    env = {"NCCL_DEBUG": "INFO", "no_proxy": "example", "HF_TOKEN": "not-for-any-log", "NODE_RANK": "7"}
    done = lab.run("run", *lab.engines[engine], "--env", "OWN=a b", "--", "python", "-c", show, *ODD, env=env)
    seen = by_node(done.stdout)
    assert sorted(seen) == ["node1", "node2"]
    for rank, (_, each) in enumerate(sorted(seen.items())):
        assert each["argv"] == ODD
        assert each["venv"] == str((cpu_prefix / "venv").resolve())
        assert (each["NODE_RANK"], each["NNODES"], each["MASTER_ADDR"]) == (str(rank), "2", "10.77.0.1")
        assert each["JAX_COORDINATOR_ADDRESS"] == f"10.77.0.1:{seen['node1']['MASTER_PORT']}"
        assert each["NCCL_SOCKET_IFNAME"] == f"fabric{rank + 1}"
        assert (each["NCCL_DEBUG"], each["OWN"], each["HF_TOKEN"]) == ("INFO", "a b", "***")
        assert "10.77.0.1" in each["no_proxy"].split(",")
        assert each.get("SLURM_CPUS_ON_NODE") == {"slurm": "8", "ssh": None}[engine]
    assert not lab.leftovers()


@both
def test_first_rank_to_fail_is_named_and_ends_the_rest(lab, engine):
    script = STUBBORN + '[ "$NODE_RANK" = 0 ] || exit 42; wait'
    done = lab.run("run", *lab.engines[engine], "--", "sh", "-c", script, expect=42, timeout=60)
    assert "Rank 1 (node2) exited with status 42" in done.stderr
    assert not lab.leftovers()


@both
def test_ctrl_c_reaches_every_rank_and_leaves_nothing(lab, engine):
    running = start_stubborn(
        lab, engine, "trap 'echo asked' USR1; trap 'echo bye; exit' INT; while :; do wait; done"
    )
    os.kill(launcher_of(running), signal.SIGINT)
    assert running.wait(60) == 130
    assert running.output.count("] bye") == 2
    assert not lab.leftovers()
    wait_for(lambda: not lab.shell("squeue --noheader"), "the allocation to end", 30)


@both
def test_killing_the_launcher_leaves_nothing(lab, engine):
    running = start_stubborn(lab, engine)
    os.kill(launcher_of(running), signal.SIGKILL)
    running.wait()
    wait_for(lambda: not lab.leftovers(), "the ranks to end", 30)


def test_usr1_is_passed_on_and_ends_nothing(lab):
    script = "trap 'echo saved; exit 0' USR1; echo ready$NODE_RANK; while :; do sleep 0.1; done"
    running = lab.start("run", *lab.engines["ssh"], "--", "sh", "-c", script)
    running.wait_for(lambda: running.output.count("ready") == 2)
    os.kill(launcher_of(running), signal.SIGUSR1)
    assert (running.wait(60), running.output.count("] saved")) == (0, 2)


def test_hang_names_the_rank_that_stopped_first(lab):
    script = '[ "$NODE_RANK" = 1 ] || { sleep 0.7; echo waiting; }; sleep 600'
    done = lab.run("run", *lab.engines["ssh"], "--hang-timeout", 3, "--", "sh", "-c", script, expect=1)
    assert "Rank 1 (node2) hung" in done.stderr
    assert not lab.leftovers()


def test_unreachable_node_and_unknown_host_key_start_nothing(lab):
    started = lab.folder / "started"
    done = lab.run("run", *lab.hosts("node1,10.77.0.2,login"), "--", "touch", started, expect=1)
    assert "10.77.0.2: Host key verification failed" in done.stderr
    assert "login: ssh: connect to host login port 22: Connection refused" in done.stderr
    assert not started.exists()


def test_cvs_cluster_file_gives_user_key_addresses_and_variables(lab):
    cluster = {
        "username": "{user-id}",
        "priv_key_file": "user_key",
        "env_vars": {"SITE": "/site/bin:$HOME"},
        "node_dict": {"node2": {"bmc_ip": "NA", "vpc_ip": "10.77.0.2"}, "node1": {"vpc_ip": "NA"}},
    }
    (lab.folder / "cluster.json").write_text(json.dumps(cluster))
    (lab.folder / "keyless").write_text(f"UserKnownHostsFile {lab.folder}/known_hosts\n")
    script = 'echo "[\\"$MASTER_ADDR\\", \\"$SITE\\", $NODE_RANK]"'
    done = lab.run(
        "run",
        "--hosts",
        lab.folder / "cluster.json",
        "--ssh-config",
        lab.folder / "keyless",
        "--",
        "sh",
        "-c",
        script,
    )
    assert by_node(done.stdout)["node1"] == ["10.77.0.2", f"/site/bin:{lab.folder}/home", 1]


def test_slurm_refusal_is_shown(lab):
    done = lab.run("run", "--nodes", 2, "--slurm=--partition=none", "--", "true", expect=1)
    assert "Slurm did not start the job" in done.stderr
    assert "invalid partition" in done.stderr.lower()


def test_ctrl_c_leaves_slurms_queue(lab):
    running = lab.start("run", "--nodes", 2, "--slurm=--begin=now+1hour", "--", "true")
    running.wait_for(lambda: "waiting for resources" in running.output)
    os.kill(launcher_of(running), signal.SIGINT)
    assert running.wait(60) == 130
    wait_for(lambda: not lab.shell("squeue --noheader"), "the job to leave the queue", 30)


def test_batch_script_runs_inside_its_allocation(lab):
    show = "import json, os, sys; print(json.dumps([os.environ['SLURM_JOB_ID'], *sys.argv[1:]]))"
    script = lab.run(
        "run", "--nodes", 2, "--sbatch", "--slurm=--output=batch.out", "--", "python", "-c", show, *ODD
    )
    (lab.folder / "job.sh").write_text(script.stdout)
    job = lab.shell("sbatch --parsable --wait job.sh").strip()
    assert by_node((lab.folder / "batch.out").read_text()) == {"node1": [job, *ODD], "node2": [job, *ODD]}


def test_a_batch_script_of_format_1_still_runs(lab, cpu_prefix):
    script = (SAMPLES / "job.sh.in").read_text()
    for name, path in {
        "@PYTHON@": sys.executable,
        "@INSTALLER@": cli.PROGRAM[-1],
        "@PREFIX@": cpu_prefix,
    }.items():
        script = script.replace(name, str(path))
    (lab.folder / "old.sh").write_text(script)
    lab.shell("sbatch --wait --output=old.out old.sh")
    assert by_node((lab.folder / "old.out").read_text()) == {"node1": 0, "node2": 1}


@pytest.mark.slow
def test_tiny_llama_trains_across_two_nodes(lab, tmp_path, cpu_prefix):
    # gRPC would use this dead proxy, were it not for no_proxy.
    proxy = ["--env", "http_proxy=http://10.77.0.9:9"]
    result = lab.run(
        "train", "llama2-7b", "--tiny", *lab.engines["slurm"], *proxy, "--output", tmp_path, "--json"
    ).json
    assert result["last_step"]["loss"] < result["first_step"]["loss"] / 2
    for rank in (0, 1):
        log = (tmp_path / f"rank-{rank}.log").read_text()
        assert "Num_devices: 2," in log and f"jax_cache_dir: {tmp_path}/" in log
        assert "completed step: 9," in log
    assert len((tmp_path / "metrics.jsonl").read_text().splitlines()) == 10
    assert not lab.leftovers()


@pytest.mark.slow
def test_verify_reduces_across_the_nodes_that_answer_and_names_the_other(lab):
    done = lab.run("verify", *lab.hosts("node[1-2],login"), "--json", expect=1)
    assert [each["status"] for each in done.json["nodes"].values()] == ["passed", "passed"]
    assert done.json["all_reduce"]["metrics"]["devices"] == done.json["devices"] == 4
    assert done.json["all_reduce"]["metrics"]["bus_gbps"] > 0
    assert [error.split(":")[0] for error in done.json["errors"]] == ["login"]


def test_doctor_compares_nodes_even_one_that_cannot_see_the_installer(lab):
    result = lab.run("doctor", "--cpu", *lab.hosts("node[1-3]"), "--json", env={"PRIMUS_JAX_BASE": None}).json
    assert sorted(result["nodes"]) == ["node1", "node2", "node3"]
    assert result["differences"]["interfaces"]["fabric3, lo"] == ["node3"]
    assert "kernel" not in result["differences"]


def test_bundle_reaches_a_node_that_shares_nothing(lab, world):
    with Server(world) as server, Site(world, server, lab.private) as site:
        site.install("jax", "--no-verify")
        site.run("bundle", "--output", lab.private / "stack.tar")
    target = [*lab.hosts("node[2-3]"), "--prefix", site.prefix]
    done = lab.run("run", *target, "--", "true", expect=1)
    assert f"node3: {site.prefix} holds nothing there" in done.stderr

    install = [
        "all",
        "--bundle",
        lab.private / "stack.tar",
        "--no-verify",
        "--python",
        site.record["choices"]["python"],
    ]
    result = lab.run(*install, *target, "--json").json
    assert result["nodes"]["node3"]["changed"]
    done = lab.run("run", *target, "--", "python", "-c", "import jax; print(repr(jax.__version__))")
    assert done.stdout.count("'0.10.0'") == 2

    # node3 cannot see the image either, and so is sent it.
    done = lab.run("run", *target, "--node-local", "--", "python", "-c", "import jax; print(jax.__file__)")
    assert done.stdout.count("/rocm-jax-copies-") == 2
    assert not lab.leftovers()


# Last, as Slurm takes a while to trust the node again.
@both
def test_node_that_drops_off_the_network_cleans_up_by_itself(lab, engine):
    running = start_stubborn(lab, engine, env={"ROCM_JAX_NODE_TIMEOUT": 5})
    lab.shell("ip link set to-node2 down")
    try:
        assert running.wait(60) == 1
        assert "Rank 1 (node2) was lost: no answer for 5 s" in running.output
        wait_for(lambda: not lab.leftovers(), "the lost node to clean up", 30)
        assert not lab.shell("squeue --noheader --states=running")
    finally:
        lab.shell("ip link set to-node2 up; ip neighbour flush all; ip -n node2 neighbour flush all")
