"""`run` on this machine, and the ways to name nodes."""

import json
import signal
import subprocess

import pytest
from hypothesis import given
from hypothesis import strategies as st

import cli
from cli import DATA
from rocm_jax_install.cluster import hosts

NAMES = [f"n{number}{tail}" for number in ("", 0, 1, 9, "09", 10, "010", "099", 100) for tail in ("", "-ib")]


@pytest.fixture
def run(cpu_prefix):
    return lambda *arguments, **options: cli.run("run", "--prefix", cpu_prefix, *arguments, **options)


def test_command_runs_in_the_generation_with_its_stdin_and_exit_code(run, cpu_prefix):
    done = run(
        "--", "python", "-c", "import sys; print(sys.prefix, input()); exit(7)", input="typed", expect=7
    )
    assert done.stdout == f"{(cpu_prefix / 'venv').resolve()} typed\n"
    assert "not found" in run("no-such-program", expect=127).stderr


def test_signals_reach_the_command_itself(run, cpu_prefix):
    run("sh", "-c", "kill -PIPE $$", expect=-signal.SIGPIPE)
    script = "trap 'exit 9' TERM; echo ready; while :; do sleep 0.05; done"
    command = [*cli.PROGRAM, "run", "--prefix", cpu_prefix, "sh", "-c", script]
    with subprocess.Popen(command, env=cli.environment(), stdout=subprocess.PIPE) as child:
        child.stdout.readline()
        child.terminate()
    assert child.returncode == 9


def test_what_the_user_set_wins(run):
    own = {
        "NNODES": "4",
        "NODE_RANK": "3",
        "MASTER_ADDR": "head",
        "MASTER_PORT": "99",
        "NCCL_SOCKET_IFNAME": "x",
    }
    show = "import json, os; print(json.dumps(dict(os.environ)))"
    seen = run("python", "-c", show, env=own | {"no_proxy": ".site"}).json
    assert own.items() <= seen.items()
    assert seen["JAX_COORDINATOR_ADDRESS"] == "head:99"
    assert {".site", "head"} <= set(seen["no_proxy"].split(","))


def test_dry_run_gives_each_source_and_no_secret(run):
    env = {"NCCL_DEBUG": "INFO", "HF_TOKEN": "short"}
    text = run("--hosts", "gpu[001-256]", "--dry-run", "--", "echo", "a b", env=env).stdout
    rows = {tuple(map(str.strip, line.split("#"))) for line in text.splitlines()}
    assert {
        ("NCCL_DEBUG=INFO", "your shell"),
        ("HF_TOKEN=***", "your shell"),
        ("JAX_PLATFORMS=cpu", "env.sh"),
    } <= rows
    assert {("NODE_RANK=0 ... 255", "the node's place"), ("echo 'a b'",), ("Nodes: gpu[001-256]",)} <= rows
    assert len(rows) < 40


@pytest.mark.parametrize(
    ("arguments", "words"),
    [
        (["--hosts", "a[3-1]"], "not a range of rising numbers"),
        (["--hosts", "a[1-2"], "not a host name"),
        (["--hosts", "a[1-999999999]"], "more than 10000 hosts"),
        (["--hosts=-oProxyCommand=true"], "not a host name"),
        (["--hosts", "a,A"], "twice"),
        (["--hosts", ""], "names no host"),
        (["--hosts", "./absent"], "there is no file"),
        (["--hosts", DATA / "acceptance/cvs/cluster.json"], "still holds {xx.xx.xx.xx|hostname}"),
        (["--hosts", "a", "--nodes", "2"], "names only 1"),
        (["--hosts", "a", "--sbatch"], "--sbatch needs --nodes"),
        (["--nodes", "2", "--sbatch", "--env", "HF_TOKEN=x"], "would hold the value of HF_TOKEN"),
        (["--nodes", "3"], "this Slurm allocation has 2"),
        (["--env", "UNSET"], "not set in this shell"),
    ],
)
def test_bad_choice_of_nodes_is_explained(run, arguments, words):
    allocation = {"SLURM_JOB_ID": "1", "SLURM_JOB_NUM_NODES": "2"}
    assert words in run(*arguments, "--dry-run", "true", env=allocation, expect=2).stderr


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16"])
@pytest.mark.parametrize(
    "text",
    [
        "# rack 1\r\nn[08-09] slots=8  # old\r\n\r\n n10:8\r\nn10\r\n",
        json.dumps({"node_dict": {name: {"vpc_ip": "NA"} for name in ("n08", "n09", "n10")}}, indent=1),
    ],
)
def test_files_of_hosts_as_people_save_them(tmp_path, text, encoding):
    (tmp_path / "hosts").write_bytes(text.encode(encoding))
    assert [host.name for host in hosts.choose(hosts=str(tmp_path / "hosts")).hosts] == ["n08", "n09", "n10"]


@given(st.sets(st.sampled_from(NAMES), max_size=30))
def test_folded_names_expand_to_the_same(names):
    assert sorted(hosts.expand(hosts.fold(names), "test")) == sorted(names)
