"""Training through Primus, against a stand-in with the habits of v26.5, v26.6 and v26.8 onwards."""

import json
import os
import re
import shutil
import subprocess
from concurrent.futures import ThreadPoolExecutor

import pytest
import yaml

import cli
import users
from clusters import Lab, with_gpus
from rocm_jax_install.fetching import mirrors
from sites import Site
from standins import Server

pytestmark = pytest.mark.slow
CONFIGS = "Primus/examples/maxtext/configs"
TURBO = {"use_turbo_grouped_gemm": True, "turbo_grouped_gemm_quant": "fp8"}
EXPERIMENTS = {
    "MI300X/llama2_7B-bf16": {},
    "MI300X/deepseek_v2_16B-bf16": {},
    "MI355X/mixtral_8x7B-fp8-turbo": TURBO,
    "MI355X/llama2_7B-bf16-turbo": {"use_turbo_grouped_gemm": True},
}


def install(site, release):
    """With the real PyYAML, and configs that set a variable of their own."""
    site.install(
        "primus",
        "jax",
        "jaxreqs",
        *["turbo"] * (release == "v26.10"),
        "--no-verify",
        release=release,
        arch="gfx942,gfx950",
    )
    shutil.copytree(os.path.dirname(yaml.__file__), site.folder / "real/yaml")
    site.env["PYTHONPATH"] = site.folder / "real"
    shutil.rmtree(site.generation / CONFIGS)
    for name, options in EXPERIMENTS.items():
        config = {"exp_name": name, "env": {"XLA_PYTHON_CLIENT_MEM_FRACTION": "0.96"}}
        if release == "v26.10":
            config["env"]["XLA_FLAGS_APPEND"] = "--xla_the_recipes=1 --xla_dump_to=/recipe"
        config["modules"] = {"pre_trainer": {"overrides": {"steps": 2, **options}}}
        (site.generation / CONFIGS / name).parent.mkdir(parents=True, exist_ok=True)
        (site.generation / CONFIGS / f"{name}-pretrain.yaml").write_text(yaml.safe_dump(config))
    (site.generation / "maxtext/src/maxtext/configs/models/deepseek2-16b.yml").write_text("num_experts: 64\n")


@pytest.fixture(scope="module")
def stacks(world):
    """stacks(release) is a prefix that every user can read."""
    with Server(world) as server, users.open_folder() as folder:
        sites = {}

        def stack(release):
            if release not in sites:
                install(sites.setdefault(release, Site(world, server, folder / release)), release)
            return sites[release]

        yield stack


def seen_by_maxtext(folder, rank=0):
    return json.loads(re.search("stand-in MaxText: (.*)", (folder / f"rank-{rank}.log").read_text())[1])


def train(site, folder, *arguments, gpu="MI300X", **options):
    site.run("train", *arguments, "--output", folder / "run", wrapper=with_gpus(folder, gpu), **options)
    return seen_by_maxtext(folder / "run")


def snapshot(checkout):
    return {path: path.lstat().st_mtime_ns for path in checkout.resolve().rglob("*")}


every_habit = pytest.mark.parametrize("release", ["v26.5", "v26.6", "v26.10"])


@every_habit
def test_what_the_user_sets_wins_and_the_folder_has_what_the_process_had(stacks, release, tmp_path):
    own = {"XLA_FLAGS": "--xla_gpu_enable_triton_gemm=true", "XLA_PYTHON_CLIENT_MEM_FRACTION": ".5"}
    real = train(stacks(release), tmp_path, "llama2-7b", env=own | {"HF_TOKEN": "short"})["variables"]
    assert own.items() <= real.items()
    recorded = json.loads((tmp_path / "run/variables-0.json").read_text())["variables"]
    assert recorded.pop("HF_TOKEN") == "***"
    assert {*own, "NVTE_CK_IS_V3_ATOMIC_FP32"} <= recorded.keys() and recorded.items() <= real.items()
    atomic = f"NVTE_CK_IS_V3_ATOMIC_FP32={real['NVTE_CK_IS_V3_ATOMIC_FP32']} "
    assert atomic in (tmp_path / "run/launch.txt").read_text()


@every_habit
def test_single_flags_go_on_top_of_primuss_tuning(stacks, release, tmp_path):
    own = {"XLA_FLAGS_APPEND": "--xla_dump_to=/x", "XLA_GPU_AUTOTUNE_LEVEL": "2"}
    real = train(stacks(release), tmp_path, "llama2-7b", env=own)["variables"]
    flags = dict(flag.split("=") for flag in real["XLA_FLAGS"].split())
    wanted = {"--xla_dump_to": "/x", "--xla_gpu_autotune_level": "2", "--xla_gpu_enable_triton_gemm": "false"}
    assert wanted.items() <= flags.items()
    assert ("--xla_the_recipes" in flags) == (release == "v26.10")
    assert real["XLA_PYTHON_CLIENT_MEM_FRACTION"] == "0.96"


@pytest.mark.parametrize("route", [[], ["--direct"]])
def test_fp8_experts_get_autotuning_or_are_refused(stacks, tmp_path, route):
    site, model = stacks("v26.5"), ["deepseek2-16b", "--precision=fp8", *route]
    flags = train(site, tmp_path, *model)["variables"]["XLA_FLAGS"]
    assert re.findall(r"autotune_level=(\d)", flags) == ["3"]
    off = {"XLA_FLAGS": "--xla_gpu_autotune_level=0"}
    refused = site.run("train", *model, "--nodes=2", "--output", tmp_path / "no", env=off, expect=2)
    assert "NaN" in refused.stderr and not (tmp_path / "no").exists()


def test_turbos_own_fp8_gets_no_quantization_and_a_mix_is_refused(stacks, tmp_path):
    site = stacks("v26.10")
    options = train(site, tmp_path, "mixtral-8x7b-turbo", "--precision=fp8", gpu="MI355X")["options"]
    assert TURBO.items() <= options.items() and "quantization" not in options
    for arguments in (["llama2-7b-turbo", "--precision=fp8"], ["mixtral-8x7b-fp8-turbo", "quantization=fp8"]):
        done = site.run("train", *arguments, "--sbatch", "--nodes=2", expect=2)
        assert "does not go with quantization" in done.stderr
    assert "not installed" in stacks("v26.6").run("train", "llama2-7b-turbo", "--nodes=2", expect=2).stderr


@users.needs_root
def test_two_users_train_at_once_on_a_prefix_that_is_not_theirs(stacks):
    site = stacks("v26.6")
    before = snapshot(site.generation / "Primus")

    def train_as(uid):
        folder = site.folder.parent / f"run-{uid}"
        env = {"HOME": "/nonexistent", "SRC_DIR": None}
        site.run("train", "llama2-7b", "--output", folder, wrapper=users.as_user(uid), env=env)
        return re.search("patch args file: (.*)", (folder / "rank-0.log").read_text())[1]

    with ThreadPoolExecutor() as pool:
        assert len(set(pool.map(train_as, (users.ALICE, users.BOB)))) == 2
    assert snapshot(site.generation / "Primus") == before


def test_the_owners_run_leaves_the_checkout_as_it_was(stacks, tmp_path):
    site = stacks("v26.5")
    before = snapshot(site.generation / "Primus")
    train(site, tmp_path, "llama2-7b")
    assert snapshot(site.generation / "Primus") == before


def test_several_nodes_over_ssh_without_dpkg_get_pensandos_tuning(stacks, tmp_path):
    site, tools = stacks("v26.5"), tmp_path / "without-dpkg"
    tools.mkdir()
    for entry in os.scandir("/usr/bin"):
        if not entry.name.startswith(("dpkg", "apt")):
            (tools / entry.name).symlink_to(entry.path)
    passed = ["--env", f"PATH={tools}", "--env", f"PYTHONPATH={site.env['PYTHONPATH']}"]
    with Lab(tmp_path, gpus=True) as lab:
        where = [*lab.engines["ssh"], "--prefix", site.prefix, "--output", tmp_path / "run"]
        lab.run("train", "llama2-7b", *where, *passed, env={"USING_AINIC": "1"})
    assert [seen_by_maxtext(tmp_path / "run", rank)["variables"]["NCCL_IB_TC"] for rank in (0, 1)] == [
        "104"
    ] * 2


def test_the_cpu_release_takes_primus_from_a_local_copy_only_when_asked(site, world):
    copy = site.folder / "my-primus"
    subprocess.run(
        ["git", "clone", "--quiet", "--mirror", world.repository("AMD-AGI/Primus"), copy], check=True
    )
    manifest = site.cpu_manifest()
    manifest.write_text(manifest.read_text() + f'primus.source.ref = "{world.commit("AMD-AGI/Primus")}"\n')
    assert "primus" not in site.plan("jaxreqs", release=manifest)
    site.server.add_package("maxtext", "0.2.3")
    manifest.write_text(manifest.read_text().replace('"python.lock"', '"python.lock", "maxtext.extra"'))
    mirror = ["--mirror", "https://github.com/AMD-AGI/Primus=my-primus"]
    site.install("primus", *mirror, "--no-verify", release=manifest, cwd=site.folder)
    assert (site.generation / "Primus/runner/direct.sh").exists()
    assert not any("Primus" in str(request) for request in site.server.requests)
    turbo = cli.run("releases", "--show", "v26.10", "--json").json["turbo"]["source"]["repository"]
    rules = mirrors.normalised({"https://github.com/AMD-AGI/Primus": str(copy)})
    assert mirrors.rewrite(turbo, rules) == turbo
