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
        (["--hosts", "4"], "4 is a number"),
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
        "n08 8\nn09\t8  n10 8\n",
        "".join(f"{name} 8 all.q@{name} UNDEFINED\n" for name in ("n08", "n09", "n10")),
        "n[08-10]\n" * 4000,
        json.dumps({"node_dict": {name: {"vpc_ip": "NA"} for name in ("n08", "n09", "n10")}}, indent=1),
    ],
)
def test_files_of_hosts_as_people_save_them(tmp_path, text, encoding):
    (tmp_path / "hosts").write_bytes(text.encode(encoding))
    assert [host.name for host in hosts.choose(hosts=str(tmp_path / "hosts")).hosts] == ["n08", "n09", "n10"]


def cluster_file(**parts):
    return json.dumps({"node_dict": {"a": {}}} | parts)


@pytest.mark.parametrize(
    ("text", "words"),
    [
        ("node01,8\n", "line 1: 8 is a number"),
        ("// rack 1\n" + cluster_file(), "line 1, column 1: this is not JSON"),
        ("10.0.0.1 node01\n", "one node or two"),
        ("".join(f"r{rack}n[0001-9999]\n" for rack in range(30)), "more than 10000 hosts"),
        (cluster_file(node_dict={f"n{number}": {} for number in range(10_001)}), "more than 10000 hosts"),
        ('{"node_dict": {"a": {}, "b": {}, "a": {}}}', "names a twice"),
        (cluster_file(node_dict={"a": {}, "A": {}}), "names A twice"),
        (cluster_file(node_dict={"a": "10.0.0.1"}), "`node_dict.a` must be an object"),
        (cluster_file(env_vars={"NCCL_DEBUG": None}), "env_vars.NCCL_DEBUG: null is no value"),
        (cluster_file(env_vars={"NCCL_IB_HCA": ["mlx5_0", "mlx5_1"]}), '"mlx5_0,mlx5_1"'),
        ('{"env_vars": ' + "[" * 600 + "]" * 600 + "}", "nested deeper"),
    ],
    ids=lambda text: text[:30],
)
def test_a_bad_file_of_hosts_is_explained(run, tmp_path, text, words):
    (tmp_path / "hosts").write_text(text)
    stderr = run("--hosts", tmp_path / "hosts", "--dry-run", "true", expect=2).stderr
    assert words in stderr and str(tmp_path / "hosts") in stderr


def test_a_cluster_files_values_are_what_libraries_read(run, tmp_path):
    variables = {"NCCL_IB_DISABLE": False, "NCCL_IB_GID_INDEX": 3.0}
    (tmp_path / "hosts").write_text(cluster_file(env_vars=variables, user_name="me"))
    done = run("--hosts", tmp_path / "hosts", "--dry-run", "true")
    assert {"NCCL_IB_DISABLE=0", "NCCL_IB_GID_INDEX=3"} <= set(done.stdout.split())
    assert "`user_name` is not a known key, and is ignored. Did you mean `username`?" in done.stderr


@pytest.mark.parametrize(
    "arguments",
    [
        ["--slurm=--export=ALL,HF_TOKEN=s3cret", "true"],
        ["--slurm", "--export ALL,WANDB_API_KEY=s3cret", "true"],
        ["--env", "https_proxy=http://me:s3cret@proxy:3128", "true"],
        ["--", "hf", "download", "--token", "s3cret"],
        ["--", "login", "--api-key=s3cret"],
        ["--", "login", "hf_s3cret" + "x" * 30],
        ["--", "sh", "-c", "export AWS_SECRET_ACCESS_KEY='s3cret'; train"],
        ["--", "login", "s3cret-of-this-shell"],
    ],
    ids=" ".join,
)
def test_no_secret_reaches_a_batch_script(run, arguments):
    done = run("--nodes", 2, "--sbatch", *arguments, env={"MY_PASSWORD": "s3cret-of-this-shell"}, expect=2)
    assert "The batch script would hold" in done.stderr and "s3cret" not in done.stdout + done.stderr


def test_a_batch_script_may_name_a_secret_without_its_value(run):
    words = [
        "eos_token_id=128001",
        "--token-file=/keys/hub",
        "git+ssh://git@forge/repo",
        "tokenizer_path=a/b",
    ]
    script = run("--nodes=2", "--sbatch", "--slurm=--export=ALL,HF_TOKEN", "--", "train", *words).stdout
    assert all(word in script for word in words)


@pytest.mark.parametrize(
    ("shell", "cause"),
    [
        ('"$@" >/dev/full', "No space left on device"),
        ('"$@" >&-', "it is closed"),
        # The first write is cut short, as on a disk that fills.
        ('trap "" XFSZ; ulimit -f 1; "$@" >script', "File too large"),
        ('trap "" XFSZ; ulimit -f 1; python=$1; shift; "$python" -u "$@" >script', "File too large"),
    ],
)
def test_output_that_cannot_be_written_is_an_error(run, tmp_path, shell, cause):
    arguments = ("--nodes=2", "--sbatch", "echo", "x" * 2000)
    done = run(*arguments, wrapper=["sh", "-c", shell, "sh"], cwd=tmp_path, expect=1)
    assert f"error: Cannot write to standard output: {cause}" in done.stderr


def test_any_file_that_is_nested_too_deeply_is_bad_input(cpu_prefix, tmp_path):
    (tmp_path / "installed.json").write_text('{"a":' * 100_000)
    done = cli.run("audit", "--prefix", cpu_prefix, "--against", tmp_path / "installed.json", expect=2)
    assert "nested too deeply" in done.stderr


def test_a_closed_pipe_is_harmless(run):
    wrapper = ["bash", "-o", "pipefail", "-c", '"$@" | true', "bash"]
    assert run("--nodes=2", "--sbatch", "true", wrapper=wrapper).stderr == ""


@given(st.sets(st.sampled_from(NAMES), max_size=30))
def test_folded_names_expand_to_the_same(names):
    assert sorted(hosts.expand(hosts.fold(names), "test")) == sorted(names)
