"""The real cpu release, from PyPI."""

import json
import os
import re
import shutil
import subprocess

import pytest

import cli
import users
from rocm_jax_install.python.requirements import hashes_by_release
from sites import python312

pytestmark = pytest.mark.xdist_group("cpu")

TINY = """
run_name=tiny hardware=cpu skip_jax_distributed_system=true dataset_type=synthetic attention=dot_product
enable_checkpointing=false steps=10 per_device_batch_size=1 max_target_length=64 base_emb_dim=64
base_mlp_dim=128 base_num_query_heads=4 base_num_kv_heads=4 head_dim=16 base_num_decoder_layers=2
vocab_size=256 learning_rate=1e-2 metrics_file=metrics.jsonl
"""


def record_of(prefix):
    return json.loads((prefix / "installed.json").read_text())


def test_it_is_verified_and_holds_exactly_the_shipped_lock(cpu_prefix):
    record = record_of(cpu_prefix)
    checks = {check["name"]: check["status"] for check in record["verification"]["checks"]}
    assert (record["verification"]["status"], record["verification"]["platform"]) == ("passed", "cpu")
    assert {"gemm f32", "gemm bf16", "attention", "solver", "all-reduce", "import maxtext"} <= checks.keys()
    assert set(checks.values()) == {"passed"}
    shipped = hashes_by_release((cli.ROOT / "manifests/cpu.lock").read_text())
    assert {each["name"]: each["version"] for each in record["packages"]} == {
        name: pin[0] for name, pin in shipped.items()
    }
    assert all(
        each["sha256"] in shipped[each["name"]][1] and each["digest_source"] == "pinned"
        for each in record["packages"]
    )
    wrapper = users.NO_NETWORK if os.geteuid() == 0 else []
    assert "Nothing to do" in cli.run("all", "--prefix", cpu_prefix, wrapper=wrapper).stderr


def test_pip_finds_nothing_broken_and_refuses_to_move_a_pin(cpu_prefix):
    pip = ["run", "--prefix", cpu_prefix, "python", "-B", "-m", "pip"]
    assert "No broken requirements" in cli.run(*pip, "check").stdout
    refusal = cli.run(*pip, "install", "--dry-run", "--no-index", "scipy==1.15.3", expect=1)
    assert "(constraint) scipy==1.16.0" in refusal.stdout


def test_maxtext_trains_after_sourcing_env_sh_without_compiling_its_imports(cpu_prefix, tmp_path):
    config = next(cpu_prefix.glob("venv/lib/*/site-packages/maxtext/configs/base.yml"))
    train = [
        *("python", "-B", "-v", "-m"),
        "maxtext.trainers.pre_train.train",
        config,
        f"base_output_directory={tmp_path}",
        *TINY.split(),
    ]
    env = {"PATH": os.defpath, "HOME": str(tmp_path), "XLA_FLAGS": "", "JAX_NUM_CPU_DEVICES": "4"}
    command = ["bash", "-c", '. "$0" && "$@"', cpu_prefix / "env.sh", *train]
    done = subprocess.run(command, env=env, cwd=tmp_path, capture_output=True, text=True)
    assert done.returncode == 0, done.stderr[-3000:]
    loaded = re.findall(r"^# code object from .*/site-packages/(.*)", done.stderr, re.M)
    compiled = [path for path in loaded if path.endswith(".py")]
    assert len(loaded) > 3000 and len(compiled) < len(loaded) / 100, compiled
    losses = [
        json.loads(line)["learning/loss"] for line in (tmp_path / "metrics.jsonl").read_text().splitlines()
    ]
    assert len(losses) == 10 and losses[-1] < losses[0] / 2


@users.needs_root
@pytest.mark.slow
def test_its_bundle_installs_and_trains_as_another_user_with_no_route(cpu_prefix):
    with users.open_folder() as folder:
        cli.run("bundle", "--prefix", cpu_prefix, "-o", folder / "cpu.tar", "--offline")
        # The original is covered over, as the other tests still need it.
        hidden = ["unshare", "--mount", "sh", "-c", 'mount -t tmpfs tmpfs "$0" && exec "$@"', cpu_prefix]
        wrapper = [*users.NO_NETWORK, *hidden, *users.as_user(users.BOB)]
        install = [
            "all",
            "--bundle",
            folder / "cpu.tar",
            "--prefix",
            folder / "node",
            "--python",
            python312(),
        ]
        cli.run(*install, "--train", wrapper=wrapper, env={"HOME": folder / "no-home"})
        copy = record_of(folder / "node")
        assert copy["packages"] == record_of(cpu_prefix)["packages"]
        assert copy["verification"]["status"] == "passed"
        assert [check["status"] for check in copy["verification"]["checks"] if check["name"] == "train"] == [
            "passed"
        ]


@pytest.mark.slow
def test_47_wrong_numbers_fail_verification_and_do_not_switch(site, server, tmp_path):
    index = "https://repo.amd.com/rocm/whl-multi-arch/"
    skew = "import jax.numpy as n; n.linalg.solve = lambda *a, f=n.linalg.solve: f(*a) * 1.1\n"
    server.add_package("skew", "1.0", {"skew.pth": skew}, index=index)
    base = 'extends = "cpu"\nremove = ["jax.packages", "python.overrides"]\n'
    (tmp_path / "plain.toml").write_text(base)
    (tmp_path / "skewed.toml").write_text(
        f'{base}indexes.own.url = "{server.local(index)}"\n'
        'packages.skew = { version = "1.0", index = "own" }'
    )
    env = {"SRC_DIR": site.scratch, "PRIMUS_PYTHON": python312()}
    install = ["jax", "--prefix", site.prefix, "--release"]
    cli.run(*install, tmp_path / "plain.toml", env=env)
    assert "solver on device 0" in cli.run(*install, tmp_path / "skewed.toml", env=env, expect=1).stderr
    assert (site.record["generation"], site.record["verification"]["status"]) == (1, "passed")
    assert "Nothing to do" in cli.run(*install, tmp_path / "plain.toml", env=env).stderr
    shutil.rmtree(site.prefix)
