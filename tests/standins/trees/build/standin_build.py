"""What every stand-in build shares: it logs itself and obeys the nearest `standin-control` folder."""

import json
import os
import subprocess
import sys
import time
from pathlib import Path

PATIENCE_SECONDS = 300  # Nothing outlives a test that forgot it for longer than this.


def control_folder():
    here = Path.cwd()
    folders = (parent / "standin-control" for parent in (here, *here.parents))
    return next((folder for folder in folders if folder.is_dir()), None)


def write_pid(name, pid):
    if control := control_folder():
        (control / f"{name}.new").write_text(str(pid))
        (control / f"{name}.new").rename(control / f"{name}.pid")


def begin(name, objects, output, argv):
    """Start the build `name`, which keeps its objects in one folder and ends by writing `output`."""
    partial = Path(objects, "partial.o")
    partial.parent.mkdir(parents=True, exist_ok=True)
    control = control_folder()
    if control is None:
        return
    record = {
        "name": name,
        "argv": argv,
        "environment": dict(os.environ),
        "cwd": os.getcwd(),
        "pid": os.getpid(),
        "started": time.time(),
        "found_partial_object": partial.exists(),
    }
    with open(control / "builds.jsonl", "a") as log:
        log.write(json.dumps(record) + "\n")
    print(f"[1/2] Building {name}", flush=True)
    order = control / name
    match order.read_text().split() if order.exists() else []:
        case ["fail"]:
            sys.exit(f"{name}.cc:1:1: error: the stand-in build was told to fail")
        case ["oom"]:
            partial.write_bytes(b"\x7fELF")
            sys.exit("g++: fatal error: Killed signal terminated program cc1plus\ncompilation terminated.")
        case ["sleep", seconds]:
            time.sleep(float(seconds))
        case ["wait"]:
            write_pid(name, os.getpid())
            while order.exists():
                time.sleep(0.05)
        case ["hang"]:
            hang(name, Path(output).absolute())


def hang(name, output):
    output.parent.mkdir(parents=True, exist_ok=True)
    output.write_bytes(b"garbage")
    child = subprocess.Popen([sys.executable, __file__, "--scribble", output])
    write_pid(f"{name}-child", child.pid)
    write_pid(name, os.getpid())
    child.wait()
    sys.exit(f"{name}: the compiler died")


def scribble(output):
    deadline = time.monotonic() + PATIENCE_SECONDS
    while time.monotonic() < deadline:
        try:
            Path(output).write_bytes(b"garbage")
        except OSError:
            pass  # The folder may come back with the next run.
        finally:
            time.sleep(0.01)


def require(condition, message):
    if not condition:
        sys.exit(f"error: {message}")


def rocm_path():
    rocm = Path(os.environ.get("ROCM_PATH", "/opt/rocm"))
    require((rocm / ".info/version").exists(), f"Could not find a ROCm installation in {rocm}")
    return rocm


def link_against_hip(compiler, source, output, *flags):
    """Build a library whose RUNPATH names the build tree, the build's venv and ROCm, as real builds do."""
    rocm = rocm_path()
    Path(output).parent.mkdir(parents=True, exist_ok=True)
    runpath = f"{Path('build').absolute()}:{sys.prefix}/lib:{rocm}/lib"
    command = [compiler, "-x", "c", "-shared", "-fPIC", source, "-o", output, *flags]
    command += [
        f"-I{rocm}/include",
        f"-L{rocm}/lib",
        "-lamdhip64",
        f"-Wl,--enable-new-dtags,-rpath,{runpath}",
    ]
    subprocess.run(command, check=True)


if __name__ == "__main__":
    if sys.argv[1] == "--scribble":
        scribble(sys.argv[2])
    else:
        begin(*sys.argv[1:4], sys.argv[4:])
