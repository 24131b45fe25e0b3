"""Resolves each ROCm release's pins against PyPI itself, and tries plugin_names on the real jaxlib 0.11.0.

Usage: benchmarks/run real_pins

Pins on AMD's indexes are left out. The floors of ROCm's MaxText fork are stood in for by those of PyPI's
MaxText 0.2.3, which is of v26.5's date.
"""

import os
import subprocess
import tempfile
from pathlib import Path

from packaging.utils import canonicalize_name
from packaging.version import Version

from rocm_jax_install.base import console
from rocm_jax_install.building.services import Services
from rocm_jax_install.env import child_env
from rocm_jax_install.fetching.cache import Cache
from rocm_jax_install.host import interpreter
from rocm_jax_install.manifests import loader
from rocm_jax_install.python.requirements import as_floors
from rocm_jax_install.python.resolve import Resolver, ask
from rocm_jax_install.stages import fixups
from rocm_jax_install.state.prefix import Prefix, StateFile
from sites import python312

FLOORS = "dependencies/requirements/generated_requirements/tpu-requirements.txt"
LOOK_UP = "from jaxlib.plugin_support import import_from_plugin as f;"
LOOK_UP += "print(f('rocm', '_solver', check_version=False))"

with tempfile.TemporaryDirectory(prefix="rji-pins-") as name, console.step("pins", "checking") as step:
    prefix, site = Prefix(Path(name)), Path(name, "site")
    environ = {**os.environ, "SRC_DIR": name}
    tools = Services(
        prefix, StateFile(prefix), environ, rules={}, cache=Cache(prefix.cache, None), offline=False
    )
    python = interpreter.describe(python312(), child_env.clean(environ))
    real = ("maxtext==0.2.3", "jaxlib==0.11.0", "jax-rocm7-pjrt==0.11.0.post1")
    tools.uv.run("pip", "install", "--no-deps", "--python", python.path, "--target", site, *real, step=step)

    for release in loader.shipped_names()[1:]:
        manifest = loader.load(release)
        pins = {canonicalize_name(name): pin for _, name, pin in manifest.release.pins() if not pin.index}
        wanted = as_floors((site / FLOORS).read_text(), FLOORS, python.minor)
        wanted.requirements += ["loguru", "wandb", "pre-commit"]
        resolver = Resolver(manifest, python, tools.uv, tools.downloader)
        lock = resolver.resolve(ask(manifest, pins, wanted, python), step, previous=None)
        assert not [each for each in lock.packages if Version(each.version).is_prerelease]
        print(f"{release}: {len(pins)} pins resolve, to {len(lock.packages)} packages", flush=True)

    # ROCm 10's plugin is not on PyPI, so the ROCm 7 shim and an empty package take its name.
    (site / "jax_plugins/xla_rocm7").rename(site / "jax_plugins/xla_rocm10")
    (site / "jax_rocm10_plugin").mkdir()
    (site / "jax_rocm10_plugin/_solver.py").touch()
    command = [python.path, "-B", "-c", LOOK_UP]
    before = subprocess.check_output(command, cwd=site, text=True)
    fixups.plugin_names(site, "jax_rocm10_plugin", step)
    after = subprocess.check_output(command, cwd=site, text=True)
    print(f"jaxlib 0.11.0 finds the plugin's solver: before, {before.strip()}; after, {after.split()[1]}")
    assert before.strip() == "None" and "jax_rocm10_plugin._solver" in after
