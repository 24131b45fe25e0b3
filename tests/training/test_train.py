"""`train` on one node: real MaxText once, and ROCm's routes against stand-ins."""

import json
import os
import re
import shutil
from pathlib import Path

import pytest

import cli
from clusters import with_gpus
from sites import Site
from standins import Server

pytestmark = pytest.mark.xdist_group("cpu")
TOKEN = "a-token-of-no-known-shape"
CONFIGS = (
    *("MI300X/llama2_7B", "MI355X/llama2_7B-bf16", "MI355X/llama2_7B-fp8", "MI325X/llama2_7B-bf16"),
    "MI300X/grok1-nanoo_fp8",
)


@pytest.mark.slow
def test_tiny_llama_trains_and_writes_only_to_its_folder(cpu_prefix, tmp_path):
    home = tmp_path / "home"
    home.mkdir()
    done = cli.run("train", "llama2-7b", "--tiny", "--prefix", cpu_prefix, cwd=tmp_path, env={"HOME": home})
    losses = [float(loss) for loss in re.findall(r"^step .* loss +(\S+)", done.stderr, re.M)]
    assert len(losses) == 10
    assert losses[-1] < losses[0] / 2
    (folder,) = (tmp_path / "runs").iterdir()
    assert (folder / "installed.json").read_bytes() == (cpu_prefix / "installed.json").read_bytes()
    assert "completed step: 9," in (folder / "rank-0.log").read_text()
    assert not list(home.iterdir())


@pytest.mark.parametrize(
    ("name", "model"),
    [
        ("Llama-2-70B", "llama2-70b"),
        ("Llama 3.1 8B", "llama3.1-8b"),
        ("jax_maxtext_train_deepseek-v2-lite-16b", "deepseek2-16b"),
        ("jax-maxtext/maxtext_MI300X_mixtral_8x7B-nanoo_fp8-pretrain", "mixtral-8x7b"),
    ],
)
def test_models_go_by_every_name(cpu_prefix, name, model):
    text = cli.run("train", name, "--dry-run", "--prefix", cpu_prefix).stdout
    assert f" model_name={model} " in text
    assert ("quantization=fp8" in text) == ("fp8" in name)


@pytest.mark.parametrize(
    ("arguments", "words"),
    [
        (["lama2-7b"], "Did you mean `llama2-7b`?"),
        (["llama2-7b", "steps", "5"], "`steps` is not KEY=VALUE"),
        (["steps=5"], "Name a model"),
        (["absent.yml"], "There is no MaxText config absent.yml"),
    ],
)
def test_bad_input_is_explained_and_writes_nothing(cpu_prefix, tmp_path, arguments, words):
    assert words in cli.run("train", *arguments, "--prefix", cpu_prefix, cwd=tmp_path, expect=2).stderr
    assert not list(tmp_path.iterdir())


@pytest.fixture(scope="module")
def rocm(world, tmp_path_factory, cpu_prefix):
    """A stand-in install with real PyYAML, and Primus configs under both their old and new names."""
    with Server(world) as server, Site(world, server, tmp_path_factory.mktemp("rocm")) as site:
        site.install("primus", "jax", "jaxreqs", "--no-verify", arch="gfx942,gfx950")
        shutil.copytree(cpu_prefix / "venv/lib/python3.12/site-packages/yaml", site.folder / "real/yaml")
        site.env["PYTHONPATH"] = site.folder / "real"
        configs = site.generation / "Primus/examples/maxtext/configs"
        shutil.rmtree(configs)
        for name in CONFIGS:
            (configs / name).parent.mkdir(parents=True, exist_ok=True)
            (configs / f"{name}-pretrain.yaml").write_text(
                f"exp_name: {name}\nuser_name: ${{PRIMUS_USER:root}}\n"
                "modules:\n  pre_trainer:\n    overrides:\n      steps: 4\n      ici_fsdp_parallelism: 8\n"
                + "      quantization: fp8\n"
                * name.endswith("-fp8")
            )
        yield site


@pytest.fixture
def train(rocm, tmp_path):
    """The result also has `log`, and the `options` and `variables` that MaxText saw."""

    def train(*arguments, gpu="MI300X", rdma=(), **options):
        folder = tmp_path / "a run; $(of) 'mine'"
        wrapper = with_gpus(tmp_path, gpu, rdma=rdma)
        done = rocm.run("train", *arguments, "--output", folder, wrapper=wrapper, cwd=tmp_path, **options)
        done.folder, done.log = folder, (folder / "rank-0.log").read_text()
        vars(done).update(json.loads(re.search("stand-in MaxText: (.*)", done.log)[1]))
        return done

    return train


def test_list_has_the_checkouts_models(rocm):
    models = {each["name"]: each["primus"] for each in rocm.run("train", "--list", "--json").json["models"]}
    assert models == {"llama2-7b": ["MI300X", "MI325X", "MI355X"], "mixtral-8x7b": [], "grok1": ["MI300X"]}


@pytest.mark.parametrize(
    ("gpu", "config", "quantization"),
    [
        ("MI300X", "MI300X/llama2_7B", "nanoo_fp8"),
        ("MI325X", "MI325X/llama2_7B-bf16", "nanoo_fp8"),
        ("MI355X", "MI355X/llama2_7B-fp8", "fp8"),
    ],
)
def test_each_gpu_gets_its_own_config_and_fp8_format(train, gpu, config, quantization):
    done = train("llama2-7b", "--precision", "fp8", gpu=gpu)
    assert f"experiment: {config}\n" in done.log
    assert (done.options["quantization"], done.options["ici_fsdp_parallelism"]) == (quantization, 8)
    assert done.variables["XLA_FLAGS"] == "--xla_gpu_enable_triton_gemm=false --xla_gpu_autotune_level=0"


def test_users_choices_survive_primus_and_no_token_is_kept(train, rocm, tmp_path):
    own = {"XLA_FLAGS": "--a=1 --b=''", "NVTE_CK_IS_V3_ATOMIC_FP32": "1", "HIP_VISIBLE_DEVICES": "5,2"}
    ports = [
        ("mlx5_0", "ACTIVE", 400),
        ("mlx5_1", "ACTIVE", 400),
        ("mlx5_10", "ACTIVE", 25),
        ("mlx5_2", "DOWN", 400),
    ]
    overrides = ["learning_rate=1e-4", "run_name=a b;$(c)", "dataset_path=./data", "base_emb_dim=32"]
    done = train(
        "llama2-7b", "--tiny", *overrides, "-v", rdma=ports, env=own | {"HF_TOKEN": TOKEN, "NNODES": "2"}
    )
    assert own.items() <= done.variables.items()
    assert (done.variables["GPUS_PER_NODE"], done.variables["CUDA_VISIBLE_DEVICES"]) == ("2", "0,1")
    assert done.variables["NCCL_IB_HCA"] == "=mlx5_0:1,mlx5_1:1"
    wanted = {
        "learning_rate": 1e-4,
        "run_name": "a b;$(c)",
        "dataset_path": f"{tmp_path}/data",
        "base_emb_dim": 32,
    }
    assert (wanted | {"base_output_directory": f"{done.folder}/output"}).items() <= done.options.items()
    assert "apt-get: nothing is installed at launch" in done.log
    assert done.variables["PIP_NO_INDEX"] == "1"
    assert "hf_access_token : ***" in done.log
    kept = [path.read_text(errors="replace") for path in done.folder.rglob("*") if path.is_file()]
    assert TOKEN not in "".join([done.stdout, done.stderr, *kept])
    assert not list(rocm.scratch.glob("rocm-jax-node-*"))
    assert not {"data", "logs", "output"} & {path.name for path in (rocm.generation / "Primus").iterdir()}


def test_slurms_copies_of_the_gpu_list_are_not_applied_twice(train):
    slurm = {"SLURM_JOB_ID": "1", "ROCR_VISIBLE_DEVICES": "4,5,6", "CUDA_VISIBLE_DEVICES": "4,5,6"}
    done = train("llama2-7b", env=slurm)
    names = ("ROCR_VISIBLE_DEVICES", "HIP_VISIBLE_DEVICES", "CUDA_VISIBLE_DEVICES", "GPUS_PER_NODE")
    assert [done.variables[name] for name in names] == ["4,5,6", "0,1,2", "0,1,2", "3"]
    assert done.options["ici_fsdp_parallelism"] == -1


def test_runs_share_compiled_programs_within_a_limit(train, rocm):
    first = train("llama2-7b")
    shared = Path(first.options["jax_cache_dir"])
    assert shared.is_relative_to(rocm.prefix / "cache")
    for age, path in enumerate([shared / "new-cache", shared / "old-cache", shared.parent / "other/a-cache"]):
        path.parent.mkdir(parents=True, exist_ok=True)
        path.write_bytes(bytes(1000))
        os.utime(path, (1e9 - age, 1e9 - age))
    second = train("mixtral-8x7b", env={"ROCM_JAX_COMPILATION_CACHE_SIZE": "1.5kB"})
    assert second.options["jax_cache_dir"] == str(shared)
    assert [path.name for path in shared.parent.glob("*/*")] == ["new-cache"]
    alone = train("llama2-7b", env={"ROCM_JAX_COMPILATION_CACHE_SIZE": "0"})
    assert alone.options["jax_cache_dir"] == f"{alone.folder}/cache/jax"


def test_primus_trains_from_a_node_local_copy(train, rocm):
    done = train("llama2-7b", "--node-local")
    assert "No node-local copy" not in done.stderr and "completed step" in done.log
    for name in ("MAXTEXT_PATH", "ROCM_PATH"):
        assert done.variables[name].startswith(f"{rocm.scratch}/rocm-jax-copies-")


@pytest.mark.parametrize("arguments", [["mixtral-8x7b"], ["llama2-7b", "--direct"]])
def test_straight_to_maxtext_without_a_config_or_on_request(train, arguments):
    done = train(*arguments, f"hf_access_token={TOKEN}")
    assert "Primus" not in done.log.replace("/Primus", "")
    assert (done.options["model_name"], done.options["hardware"]) == (arguments[0], "gpu")
    assert done.variables["HF_TOKEN"] == "***"
    assert TOKEN not in (done.folder / "launch.txt").read_text()


@pytest.mark.parametrize(
    ("arguments", "words"),
    [
        (["--env", "JAX_PLATFORMS=cpu"], ["is running on the CPU", "fix:"]),
        (["learning_rate=50"], ["not a number, at step 2", "RCCL_WARP_SPEED_AUTO"]),
        (["steps=0"], ["without a single step", "fix:"]),
        (["attention=missing"], ["exited with status 1", "No module named 'transformer_engine'"]),
        (["hang_at=2", "--direct", "--hang-timeout", "4"], ["hung: no progress for 4 s"]),
    ],
)
def test_silent_failures_fail_with_their_cause(train, arguments, words):
    done = train("llama2-7b", *arguments, "--json", expect=1)
    assert done.json["status"] == "failed"
    assert all(each in done.stderr for each in words), done.stderr


def test_second_run_in_a_folder_keeps_the_first_ones_log(train):
    train("mixtral-8x7b", "steps=1")
    done = train("mixtral-8x7b", "steps=2")
    assert "steps: 1\n" in (done.folder / "rank-0.log.1").read_text()
