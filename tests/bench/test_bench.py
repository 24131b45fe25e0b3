"""`bench`: once with real MaxText, and its other paths with the stand-in trainer on made-up GPUs."""

import csv
import json
import signal
from xml.etree import ElementTree

import pytest

import cli
from clusters import Lab, with_gpus
from rocm_jax_install.bench import cvs_config
from rocm_jax_install.bench.gates import rdma_problem
from sites import Running, Site
from standins import Server

slow = pytest.mark.slow
CVS = cli.DATA / "acceptance" / "cvs"
OLDER = CVS / "layout-v1/mi300x_jaxmaxtext_llama-3.3-70b_single.json"
OLDER_DISTRIBUTED = CVS / "layout-v1/mi355x_jaxmaxtext_llama-3.1-8b_distributed.json"
NEWER = CVS / "layout-v2/mi3xx_jaxmaxtext_llama-3.3-70b_single.json"
NEWER_THRESHOLDS = CVS / "layout-v2/mi300x_jaxmaxtext_llama-3.3-70b_single_threshold.json"
TOKENS = "training.tokens_per_sec_per_gpu"


def runs_of(result):
    return {run["name"]: run for run in result["stages"] + result["sweeps"]}


def failures(result):
    return {
        (run["name"], check["name"]): check["detail"]
        for run in runs_of(result).values()
        for check in run["checks"]
        if check["status"] == "FAIL"
    }


def write_config(folder, sweeps, cell=None, options=None, **blocks):
    """A config in the newer layout, with its thresholds beside it."""
    (folder / "own_threshold.json").write_text(json.dumps(dict.fromkeys(sweeps, cell or {})))
    config = {
        "train_params": {"maxtext_config": {"model_name": "llama2-7b", "steps": 14, **(options or {})}},
        "smoke": {"enabled": False},
        "sweeps": sweeps,
    }
    (folder / "own.json").write_text(json.dumps(config | blocks))
    return folder / "own.json"


@pytest.mark.xdist_group("cpu")
def test_real_maxtext_passes_honest_thresholds_and_fails_impossible_ones(cpu_prefix, tmp_path):
    sweeps = {"BS=1,PRECISION=BF16,SL=64": {}, "BS=2,PRECISION=BF16,SL=32": {}}
    shape = {"base_emb_dim": 64, "base_mlp_dim": 128, "base_num_query_heads": 4, "base_num_kv_heads": 4}
    shape |= {"head_dim": 16, "base_num_decoder_layers": 1, "vocab_size": 256, "attention": "dot_product"}
    honest = {TOKENS: {"kind": "min", "value": 10}, "training.final_loss": {"kind": "max", "value": 3}}
    resume = {"enabled": True, "steps_before_ckpt": 8, "steps_after_resume": 2, "loss_tolerance": 0.001}
    config = write_config(
        tmp_path,
        sweeps,
        honest,
        {**shape, "hardware": "cpu", "learning_rate": 0.01, "save_checkpoint_on_completion": False},
        gpus_per_node=1,
        checkpoint_resume=resume,
    )
    bench = ("bench", config, "--prefix", cpu_prefix, "--out", tmp_path / "out", "--json")
    result = cli.run(*bench, env={"HOME": tmp_path}).json
    assert [(run["status"], run["steps"]) for run in runs_of(result).values()] == [
        ("PASS", steps) for steps in (8, 4, 14, 14)
    ]
    saved, resumed = result["stages"]
    assert saved["metrics"]["training.checkpoint_save_seconds"] > 0
    assert resumed["metrics"]["training.checkpoint_load_seconds"] > 0
    assert result["versions"]["maxtext"] in (tmp_path / "out/report.html").read_text()

    impossible = tmp_path / "impossible.json"
    impossible.write_text(json.dumps({name: {TOKENS: {"kind": "min", "value": 1e9}} for name in sweeps}))
    again = cli.run(*bench, "--resume", "--thresholds", impossible, expect=1)
    assert again.stderr.count("kept from the earlier run") == 4
    assert set(failures(again.json)) == {(name, TOKENS) for name in sweeps}


@pytest.fixture(scope="module")
def stack(world, tmp_path_factory):
    with Server(world) as server, Site(world, server, tmp_path_factory.mktemp("bench")) as site:
        site.install("maxtext", "jax", "te", "--no-verify", arch="gfx942,gfx950")
        yield site


class Bench:
    """Runs `bench` on eight MI300X, and knows how the trainer was called."""

    def __init__(self, site, folder):
        self.site, self.folder, self.out = site, folder, folder / "out"
        self.env = {"JAX_TEST_CALLS": folder / "calls"}
        self.wrapper = with_gpus(folder)

    def __call__(self, *arguments, env=None, **options):
        options = {"wrapper": self.wrapper, "cwd": self.folder, **options}
        return self.site.run("bench", *arguments, env=self.env | (env or {}), **options)

    def result(self, *arguments, **options):
        return self(*arguments, "--out", self.out, "--json", **options).json

    @property
    def calls(self):
        path = self.env["JAX_TEST_CALLS"]
        return [json.loads(line) for line in path.read_text().splitlines()] if path.exists() else []

    def options(self, *names):
        return [tuple(call["options"].get(name) for name in names) for call in self.calls]

    @property
    def rows(self):
        rows = csv.DictReader((self.out / "perf.csv").read_text().splitlines())
        return [(row["args"], row["status"]) for row in rows if row["metric"] == "tok_per_s_per_gpu"]


@pytest.fixture
def bench(stack, tmp_path):
    return Bench(stack, tmp_path)


@slow
@pytest.mark.parametrize(
    "given", [[OLDER], [NEWER, "--thresholds", NEWER_THRESHOLDS]], ids=["older", "newer"]
)
def test_cvss_own_configs_run_unchanged(bench, given):
    result = bench.result(*given, expect=1)
    assert bench.options("steps", "per_device_batch_size", "max_target_length", "quantization") == [
        ("5", "1", "2048", ""),
        ("30", "5", "8192", ""),
        ("30", "5", "8192", "nanoo_fp8"),
    ]
    _, options, variables = bench.calls[-1].values()
    assert (options["model_name"], options["attention"]) == ("llama3.3-70b", "cudnn_flash_te")
    assert "{" not in options["tokenizer_path"] and variables["XLA_PYTHON_CLIENT_MEM_FRACTION"] == "0.97"
    assert "--xla_gpu_enable_command_buffer= --xla" in variables["XLA_FLAGS"]
    assert "container.image" in result["notes"][0]
    # 1000 tokens/s meets AMD's mark for bf16, and not that for fp8.
    bf16, fp8 = result["sweeps"]
    assert list(failures(result)) == [(fp8["name"], TOKENS)]
    assert [round(run["metrics"]["steady.peak_utilisation_pct"]) for run in (bf16, fp8)] == [40, 20]
    assert (bf16["metrics"]["training.tokens_per_sec_total"], result["gpu"]) == (8000, "MI300X")


@slow
def test_a_model_needs_no_file_and_can_record_its_thresholds(bench):
    model = ("--model", "jax_maxtext_train_llama-2-7b", "--no-smoke", "steps=12")
    done = bench(*model, "--sweep", "sl=8192, Bs=4, precision=fp8", "--record", "t.json", "--checkpoint")
    assert bench.options(
        "model_name", "per_device_batch_size", "max_target_length", "quantization", "steps"
    ) == [("llama2-7b", "4", "8192", "nanoo_fp8", steps) for steps in ("12", "8", "14")]
    assert "at step 6 before, 11.7 at step 6 after" in done.stdout
    (first,) = bench.folder.glob("bench-llama2-7b-*")
    again = bench.result(
        *model, "--sweep", "BS=4,PRECISION=FP8,SL=8192", "--thresholds", "t.json", "--against", first
    )
    assert [check["expected"] for check in again["sweeps"][0]["checks"] if check["name"] == TOKENS] == [
        ">= 950"
    ]
    assert {change["verdict"] for change in again["comparison"]["changes"]} == {"same"}


@slow
def test_one_failure_spares_the_other_sweeps(bench, tmp_path):
    faults = {"oom": {"oom_at": 3}, "nan": {"nan_at": 3}, "early-exit": {"exit_at": 3}}
    faults |= {"lost-gpu": {"lost_gpus": 1}, "none": {}}
    result = bench.result(write_config(tmp_path, faults), expect=1)
    found = failures(result)
    assert "was stopped: error pattern" in found["oom", "training"] and "memory" in found["oom", "training"]
    assert found["nan", "finite loss"] == "the loss is nan at step 3"
    assert "at step 2 of 14" in found["early-exit", "training"]
    assert ("lost-gpu", "devices") in found
    assert bench.rows == [(fault, "SUCCESS" if fault == "none" else "FAILURE") for fault in faults]
    # Judged again from its folder, it gives the same answers.
    again = cli.run("report", bench.out, "--json", expect=1).json
    assert [run["status"] for run in again["sweeps"]] == ["FAIL"] * 4 + ["PASS"]


def test_a_bench_is_judged_and_its_result_keeps_the_verdict(bench, tmp_path):
    config = write_config(tmp_path, {"BS=1": {}}, {TOKENS: {"kind": "min", "value": 1001}})
    result = bench.result(config, expect=1)
    assert list(failures(result)) == [("BS=1", TOKENS)] and result["metrics"][TOKENS] == 1000
    assert failures(cli.run("report", bench.out, "--json", expect=1).json) == failures(result)
    assert "holds a bench" in cli.run("report", bench.out, "--out", bench.out, expect=2).stderr


@slow
def test_resume_repeats_a_run_whose_shell_or_config_file_has_changed(bench, tmp_path):
    (tmp_path / "site.yml").write_text("base_config: parent.yml\n")
    (tmp_path / "parent.yml").write_text("base_config: base.yml\nlearning_rate: 0.5\n")
    config = write_config(tmp_path, {"a": {}}, options={"base_config": "site.yml"})
    resume, flags = (config, "--resume", "--out", bench.out), {"XLA_FLAGS": "--xla_new=1"}
    bench.result(config)
    (bench.out / "runs/sweep-a/notes.txt").write_text("mine")
    assert "kept from the earlier run" in bench(*resume).stderr
    assert "XLA_FLAGS changed, so it runs again" in bench(*resume, env=flags).stderr
    (tmp_path / "parent.yml").write_text("base_config: base.yml\nlearning_rate: 0.25\n")
    assert "parent.yml changed, so it runs again" in bench(*resume, env=flags).stderr
    assert len(bench.calls) == 3
    assert (bench.out / "superseded-runs/sweep-a-1/notes.txt").read_text() == "mine"
    assert len(cli.run("explain", bench.out, "--json").json["files"]) == 1


@slow
@pytest.mark.parametrize("name", ["runs/smoke/output/weights", "result.json", "junit.xml"])
@pytest.mark.parametrize("flags", [[], ["--resume"]], ids=["new", "resumed"])
def test_a_users_folder_is_left_as_it_is(bench, name, flags):
    (bench.out / name).parent.mkdir(parents=True)
    (bench.out / name).write_text("mine")
    before = sorted(bench.out.rglob("*"))
    bench("--model", "llama2-7b", "--out", bench.out, *flags, expect=2)
    assert sorted(bench.out.rglob("*")) == before and (bench.out / name).read_text() == "mine"


@slow
@pytest.mark.parametrize(("gpu", "quantization"), [("MI300X", "nanoo_fp8"), ("MI355X", "fp8")])
def test_fp8_in_a_config_is_the_nodes_own_format(bench, tmp_path, gpu, quantization):
    config = write_config(tmp_path, {"PRECISION=FP8": {}}, options={"quantization": ""})
    bench.result(config, wrapper=with_gpus(tmp_path, gpu))
    assert bench.options("quantization") == [(quantization,)]


@slow
def test_gfx90a_trains_in_bf16_and_fp8_is_refused_before_anything_runs(bench, tmp_path):
    wrapper = with_gpus(tmp_path, "MI250X")
    model = ("--model", "llama2-7b", "--sweep", "PRECISION=BF16")
    named = write_config(tmp_path, {"a": {}, "b": {"quantization": "nanoo_fp8"}})
    for arguments in ((*model, "--sweep", "PRECISION=FP8"), (named,)):
        assert "gfx90a" in bench(*arguments, "--out", bench.out, wrapper=wrapper, expect=2).stderr
    assert not bench.calls and not bench.out.exists()
    result = bench.result(*model, wrapper=wrapper)
    assert result["gpu"] == "MI250X"
    assert result["metrics"]["steady.peak_utilisation_pct"] == pytest.approx(100 * 523 / 191.5)


@slow
def test_a_failed_smoke_run_gates_the_rest(bench, tmp_path):
    config = write_config(tmp_path, {"a": {}}, smoke={}, error_patterns={"mine": r"^config param steps: \d$"})
    result = bench.result(config, "--checkpoint", expect=1)
    assert "`mine` matched" in failures(result)["smoke run", "training"]
    assert [run["status"] for run in runs_of(result).values()] == ["FAIL", "SKIPPED", "SKIPPED", "SKIPPED"]
    assert len(bench.calls) == 1 and bench.rows == [("a", "SKIPPED")]


@slow
def test_an_interrupted_bench_goes_on(bench, stack, tmp_path):
    config = write_config(
        tmp_path,
        {"a": {}, "b": {"wait_for": str(tmp_path / "go")}},
        paths={"log_dir": str(tmp_path / "logs")},
    )
    command = [*bench.wrapper, *cli.PROGRAM, "bench", config, "--prefix", stack.prefix]
    with Running(
        list(map(str, command)), cli.environment(stack.env | bench.env), tmp_path / "log"
    ) as running:
        running.wait_for(lambda: len(bench.calls) == 2)
        running.send_signal(signal.SIGINT)
    (bench.out,) = (tmp_path / "logs").iterdir()
    assert running.returncode == 130 and f"--resume --out {bench.out}" in running.output
    partial = json.loads((bench.out / "result.json").read_text())
    assert (partial["verdict"], [run["status"] for run in partial["sweeps"]]) == (
        "INCOMPLETE",
        ["PASS", "SKIPPED"],
    )
    assert ElementTree.parse(bench.out / "junit.xml").getroot().get("errors") == "1"
    assert "holds earlier results" in bench(config, "--out", bench.out, expect=2).stderr

    (tmp_path / "go").touch()
    bench(config, "--resume")
    assert ["wait_for" in call["options"] for call in bench.calls] == [False, True, True]
    assert bench.rows == [("a", "SUCCESS"), ("b", "SUCCESS")]
    # Other settings are another measurement.
    bench(config, "--resume", "--sweep", "A", "steps=12")
    assert bench.options("steps")[3:] == [("12",)]


@slow
@pytest.mark.parametrize(
    ("fault", "limits", "failed"),
    [
        ({}, {"max_save_seconds": 11, "max_load_seconds": 7}, "training.checkpoint_save_seconds"),
        ({"disk_full_at": 0}, {}, "training"),
        ({"restores": False}, {}, "first resumed step"),
        ({"loss_jump": 1}, {}, "loss across resume"),
    ],
)
def test_each_checkpoint_check_can_fail(bench, tmp_path, fault, limits, failed):
    rule = {"enabled": True, "smoke_model_overrides": fault, **limits}
    result = bench.result(write_config(tmp_path, {"a": {}}, checkpoint_resume=rule), expect=1)
    assert [check for _, check in failures(result)] == [failed]
    assert not list(bench.out.glob("runs/checkpoints-*"))


HUB = """
import os
def snapshot_download(repository, local_dir, allow_patterns, ignore_patterns):
    if repository != "org/open" or os.environ["HF_TOKEN"] != "my-own-secret":
        raise OSError(f"401 for {repository} with {os.environ['HF_TOKEN']}")
    local_dir.mkdir(parents=True)
    (local_dir / "tokenizer.json").touch()
"""


@slow
@pytest.mark.parametrize("repository", ["org/open", "org/gated"])
def test_real_data_fetches_the_tokenizer_first(bench, tmp_path, repository):
    (tmp_path / "huggingface_hub.py").write_text(HUB)
    (tmp_path / "token").write_bytes("my-own-secret\r\n".encode("utf-16"))
    paths = {
        "shared_fs": str(tmp_path),
        "models_dir": "{shared_fs}/models",
        "hf_token_file": "{shared_fs}/token",
    }
    options = {"dataset_type": "hf", "tokenizer_path": "{paths.models_dir}/mine"}
    params = {"hf_model_id": repository, "maxtext_config": options}
    config = write_config(tmp_path, {"a": {}}, paths=paths, train_params=params)
    works = repository == "org/open"
    result = bench.result(config, env={"PYTHONPATH": tmp_path}, expect=0 if works else 1)
    assert (tmp_path / "models/mine/tokenizer.json").exists() == bool(bench.calls) == works
    assert works or "401 for org/gated with ***" in failures(result)["tokenizer", "tokenizer"]
    assert not any(b"my-own-secret" in path.read_bytes() for path in bench.out.rglob("*.*") if path.is_file())


@slow
def test_two_nodes_over_ssh(bench, stack, tmp_path):
    sweeps = {"good": {}, "bad": {"oom_at": 3, "only_rank": 1}}
    sweeps["silent"] = {"exit_at": 0, "only_rank": 1}
    bench(write_config(tmp_path, {"good": {}}, gpus_per_node=1), "--out", "one")
    (tmp_path / "lab").mkdir()
    cluster = tmp_path / "cluster.json"
    cluster.write_text(
        json.dumps({"node_dict": {"node1": {}, "node2": {}}, "env_vars": {"GPUS_PER_NODE": "1"}})
    )
    with Lab(tmp_path / "lab") as lab:

        def on_two(variables, out):
            config = write_config(tmp_path, sweeps, gpus_per_node=1, container={"env": variables})
            arguments = (config, *lab.hosts(cluster), "--against", tmp_path / "one", "--out", tmp_path / out)
            return lab.run(
                "bench", *arguments, "--prefix", stack.prefix, "--json", env=bench.env, expect=1
            ).json

        result = on_two({"NCCL_IB_HCA": "rdma0"}, "rdma")
        assert failures(result) == {
            ("RDMA check", "RDMA ports"): "node[1-2]: rdma0 of NCCL_IB_HCA is missing or down"
        }
        result = on_two({"NCCL_IB_HCA": "rdma0", "NCCL_IB_DISABLE": "1"}, "tcp")
        assert not lab.leftovers()
    assert [sweep for sweep, _ in failures(result)] == ["bad", "silent"]
    assert failures(result)["bad", "training"].startswith("Rank 1 (node2) was stopped")
    assert result["metrics"]["training.scaling_efficiency_pct"] == pytest.approx(90)
    assert "rank-1.log" in (tmp_path / "tcp/report.html").read_text()


@pytest.mark.parametrize(
    ("wanted", "fine"),
    [
        ("", True),
        ("mlx5_1", True),
        ("=mlx5_1", False),
        ("mlx5_0:1,mlx5_10", True),
        ("mlx5_0:2", False),
        ("^mlx5", False),
    ],
)
def test_rdma_ports_are_matched_as_rccl_does(wanted, fine):
    assert (rdma_problem({"mlx5_0:1": 400, "mlx5_1:1": 0, "mlx5_10:1": 400}, wanted) is None) == fine


@slow
def test_a_dry_run_of_a_config_as_people_save_it(bench, tmp_path):
    config = tmp_path / "saved.json"
    text = OLDER_DISTRIBUTED.read_text().replace('"ib_hca": "<changeme>"', '"ib_hca": "rdma0"')
    config.write_bytes(text.replace('"<changeme>"', '""').replace("\n", "\r\n").encode("utf-16"))
    limits = OLDER_DISTRIBUTED.with_name(f"{OLDER_DISTRIBUTED.stem}_threshold.json")
    (tmp_path / limits.name).write_text("\ufeff" + limits.read_text().replace(",STEPS=", ", steps = "))
    assert "is a distributed config" in bench(config, "--dry-run", expect=2).stderr
    stdout = bench(config, "--dry-run", "--hosts", "gpu[1-2].invalid").stdout
    assert stdout.startswith("Stages: RDMA check; smoke run; NNODES=2,")
    assert "NCCL_IB_HCA=rdma0" in stdout and " quantization=fp8 " in stdout
    assert not bench.calls


@slow
@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ([NEWER], f"{NEWER}: threshold_json still holds <changeme>"),
        ([OLDER_DISTRIBUTED], f"{OLDER_DISTRIBUTED} still holds <changeme> in training.nccl.ib_hca_list"),
        ([OLDER, "--thresholds", NEWER_THRESHOLDS], f"{NEWER_THRESHOLDS} has thresholds for `BS=5,"),
        ([OLDER, "--hosts", CVS / "cluster.json"], "cluster.json: `node_dict` still holds"),
        ([OLDER, "--sweep", "BS=9"], "a sweep that does not exist"),
        ([NEWER_THRESHOLDS], "is not a CVS jaxmaxtext config"),
        (["--model", "llama2-7b", "--sweep", "BATCH=4"], "`BATCH` is unknown"),
        (["--model", "llama2-7b", "--sweep", "BS=0"], "BS must be a number above 0"),
        (["--model", "llama2-7b", "--resume"], "There is no bench to resume"),
        (["llama2-7b"], "write --model llama2-7b"),
    ],
)
def test_bad_input_is_named_before_anything_runs(bench, arguments, message):
    assert message in bench(*arguments, expect=2).stderr
    assert not bench.calls and not list(bench.folder.glob("bench-*"))


@slow
def test_no_setting_of_a_config_vanishes(bench, tmp_path):
    site = tmp_path / "site"
    site.mkdir()
    (site / "site.yml").write_text("base_config: base.yml\nlearning_rate: 0.5\n")
    variables = {"XLA_FLAGS": "--xla_kept=1 --xla_both=old", "NCCL_IB_DISABLE": True}
    config = write_config(
        site, {"BS=1": {}}, container={"env": variables}, loss_curve={"max_slop": 1}, run=[]
    )
    data = json.loads(config.read_text())
    data["train_params"]["maxtext_config"]["base_config"] = "site.yml"
    data["train_params"]["xla_flags"] = {"xla_both": "new"}
    config.write_text(json.dumps(data))
    stderr = bench(config, "--out", bench.out).stderr
    assert "`loss_curve.max_slop` is not a known key, and is ignored. Did you mean `max_slope`?" in stderr
    assert "`run` is not a known key, and is ignored. Did you mean `runs`?" in stderr
    (call,) = bench.calls
    assert {"--xla_kept=1", "--xla_both=new"} <= set(call["variables"]["XLA_FLAGS"].split())
    assert "old" not in call["variables"]["XLA_FLAGS"] and call["variables"]["NCCL_IB_DISABLE"] == "1"
    assert "learning_rate: 0.5" in call["config"]


@pytest.mark.parametrize("config", [OLDER, OLDER_DISTRIBUTED, NEWER], ids=lambda path: path.stem)
def test_cvss_own_configs_have_no_unknown_key(config, capsys):
    assert cvs_config.load(config, to_run=False).sweeps
    assert capsys.readouterr().err == ""
