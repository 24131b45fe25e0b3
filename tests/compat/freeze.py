"""Saves samples of all that a release stores and answers: python tests/compat/freeze.py CHECKOUT FOLDER

CHECKOUT holds the release. Run this with the tests' Python, once for each format, and never over old samples.
"""

import json
import shutil
import subprocess
import sys
import tempfile
from pathlib import Path

CHECKOUT, OUTPUT = (Path(each).resolve() for each in sys.argv[1:])
sys.path[:1] = [str(CHECKOUT / "installer"), str(Path(__file__).parent.parent)]

import tomli_w  # noqa: E402

import cli  # noqa: E402
from compat import interface, samples  # noqa: E402
from compat.samples import BENCH, BUNDLE, CACHE, MANIFEST, PREFIX, PYTHON, Sandbox  # noqa: E402
from sites import standin_pins  # noqa: E402
from standins import Server, World, archives, rocm  # noqa: E402

# Bytecode and logs are made again. The build tools are other people's code, and no build is repeated.
LEFT_OUT = ["**/__pycache__", "stack/logs/*", "stack/cache/uv", "stack/cache/ccache", "**/venv/bin/activate*"]
LEFT_OUT += ["**/_virtualenv.*", "bench/report.html"]
LEFT_OUT += [f"cache/files/*/{name}-*" for name in ("pip", "setuptools", "wheel", "packaging")]


def manifest(world, variable):
    """No pip, and MaxText as a wheel, so that every file in the samples is a stand-in's."""
    own = {
        "extends": "v26.5",
        "remove": ["packages.pip", "maxtext.source", "maxtext.requirements", "maxtext.archives"],
        "stages": ["venv", "rocm", "maxtext", "jax", "te", "primus", "rccl", "ucx", "manifest", "verify"],
        "environment": {"defaults": {"SITE_VARIABLE": variable}},
    }
    return tomli_w.dumps(own | standin_pins(world, "v26.5") | {"maxtext": {"version": "0.2.3"}})


def store(sandbox, world, server):
    tree = archives.tree("maxtext")
    files = {name.removeprefix("src/"): text for name, text in tree.items() if name.startswith("src/")}
    files |= {"maxtext/__init__.py": "", "maxtext/configs/base.yml": "steps: 10\n"}
    server.add_package("maxtext", "0.2.3", files, requires=["absl-py"])
    install = ["all", "--prefix", PREFIX, "--release", MANIFEST, "--arch", "gfx942", "--python", PYTHON]
    install += ["--cache", CACHE, "--mirror", server.mirror, "--mirror", f"pypi={server.index_url}"]
    # Two generations, which have different reasons to build TransformerEngine from source.
    for variable, route in ("first", ["--force-source"]), ("second", ["--auto"]):
        sandbox.outside(MANIFEST).write_text(manifest(world, variable))
        sandbox.run(*install, *route)
    sandbox.run("bundle", "--prefix", PREFIX, "--output", BUNDLE)
    sandbox.run("bench", "--model", "llama2-7b", "--direct", "--prefix", PREFIX, "--out", BENCH)
    script = sandbox.run("run", "--prefix", PREFIX, "--nodes", 2, "--sbatch", "--", "printenv", "NODE_RANK")
    places = {sys.executable: "@PYTHON@", cli.PROGRAM[-1]: "@INSTALLER@", str(PREFIX): "@PREFIX@"}
    text = script.stdout
    for path, name in places.items():
        text = text.replace(path, name)
    (OUTPUT / "job.sh.in").write_text(text)
    shutil.copy(sandbox.outside(MANIFEST), OUTPUT)
    for path in [path for pattern in LEFT_OUT for path in sandbox.folder.glob(pattern)]:
        shutil.rmtree(path) if path.is_dir() else path.unlink(missing_ok=True)
    names = [path.name for path in (PREFIX, CACHE, BUNDLE, BENCH)]
    command = ["tar", "--create", "--xz", "--numeric-owner", "--file", OUTPUT / "stored.tar.xz", *names]
    subprocess.run(command, cwd=sandbox.folder, check=True)


def main():
    cli.PROGRAM[-1], samples.SAMPLES, rocm.PADDING_BYTES = str(CHECKOUT / "installer"), OUTPUT, 0
    OUTPUT.mkdir(exist_ok=True)
    with tempfile.TemporaryDirectory() as name:
        world = World.build(Path(name, "world"))
        with Server(world) as server:
            sandbox = Sandbox(Path(name, "made"))
            (sandbox.folder / "tools").mkdir()
            (sandbox.folder / "tools/pkg-config").symlink_to("/bin/true")
            sandbox.env["PATH"] += ":/mnt/tools"
            store(sandbox, world, server)
        described = {
            "answers": interface.answers(Sandbox(Path(name, "used")).unpack()),
            "commands": interface.commands(),
            "store-keys": interface.store_keys(),
        }
    for name, table in described.items():
        rows = (f"{json.dumps(key)}: {json.dumps(value)}" for key, value in table.items())
        (OUTPUT / f"{name}.json").write_text("{\n" + ",\n".join(rows) + "\n}\n")


if __name__ == "__main__":
    main()
