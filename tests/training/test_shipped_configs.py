"""Every MaxText config that Primus ships, through our recipe, Primus's loader and MaxText's validation.

RJI_TEST_PRIMUS names a git repository of https://github.com/AMD-AGI/Primus.
"""

import os
import subprocess
from dataclasses import replace

import pytest

import cli
from rocm_jax_install.base.errors import BadInput
from rocm_jax_install.cluster import preview, variables
from rocm_jax_install.cluster.hosts import Nodes
from rocm_jax_install.host import gpu_models
from rocm_jax_install.host.gpus import Gpu
from rocm_jax_install.state.prefix import Generation
from rocm_jax_install.training import checks, models, recipe, validation

pytestmark = [pytest.mark.slow, pytest.mark.xdist_group("cpu")]
REVISIONS = {"v26.5": "ca7ddda3", "v26.6": "release/v26.6"}
# The configs are written for ROCm's fork of MaxText, and the cpu release has Google's.
ONLY_IN_THE_FORK = ["moe_dispatch_no_expert_sharding"]


@pytest.fixture
def generation(release, cpu_prefix, tmp_path):
    """The cpu release's, with this Primus."""
    if not (repository := os.environ.get("RJI_TEST_PRIMUS")):
        pytest.skip("needs RJI_TEST_PRIMUS")
    for name in ("venv", "env.sh", "installed.json"):
        (tmp_path / name).symlink_to((cpu_prefix / name).resolve())
    (tmp_path / "Primus").mkdir()
    archive = ["git", "-C", repository, "archive", REVISIONS[release], "primus", "examples/maxtext"]
    subprocess.run(["tar", "-xC", tmp_path / "Primus"], input=subprocess.check_output(archive), check=True)
    yield Generation(tmp_path)
    validation.close()


@pytest.mark.parametrize("release", REVISIONS)
def test_each_config_is_reached_by_its_name_and_is_valid_on_eight_gpus(generation, release, tmp_path):
    user, record = cli.environment(), generation.record()
    stages = {**record.stages, "primus": None, "turbo": None}
    record = record.model_copy(update={"platform": "rocm", "stages": stages})
    (here,) = preview.placeholder_nodes(Nodes(), user, generation)
    shipped, refused = sorted((generation.path / models.PRIMUS_CONFIGS).glob("*/*.yaml")), {}
    for path in shipped:
        gpu = gpu_models.by_name(path.parent.name)
        node = replace(here, facts=replace(here.facts, gpus=[Gpu(gpu.arch, gpu.name) for _ in range(8)]))
        (settings,) = variables.for_nodes(Nodes(), [node], user, "rocm")
        try:
            chosen = recipe.build(generation, record, recipe.Training(tmp_path, path.stem), node, settings)
            assert chosen.config == path
            resolved = validation.resolve(
                generation, replace(chosen, dropped=ONLY_IN_THE_FORK), settings, user
            )
            assert resolved and resolved.mesh, path
            checks.refuse_uneven_batch(resolved)
        except BadInput as refusal:
            refused[f"{path.parent.name}/{path.stem}"] = refusal.summary
    assert len(shipped) > 20
    assert refused == {}
