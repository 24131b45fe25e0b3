"""Usage: python start.py ARGUMENT...

The training process. It runs Primus or MaxText's trainer as job.json says, in the environment that was asked
for, and prints that environment as it really is.
"""

import functools
import gc
import importlib
import json
import multiprocessing.resource_tracker
import os
import runpy
import signal
import sys
import threading
import types
from pathlib import Path

HERE = Path(__file__).resolve().parent
JOB = json.loads((HERE / "job.json").read_text())
AUTOTUNE = "--xla_gpu_autotune_level"
GC_THRESHOLDS = gc.get_threshold()
# Imports make millions of objects and little garbage. Collecting among them takes a fifth of their time.
GC_THRESHOLD_WHILE_IMPORTING = 10_000_000


def settle_variables() -> None:
    """From v26.6, Primus sets variables inside this process, later than any of its options can."""
    os.environ.update(JOB.get("values", {}))
    flags, wanted = os.environ.get("XLA_FLAGS", "").split(), dict(JOB["xla_flags"])
    # XLA heeds the last of a repeated flag.
    level = next((flag for flag in reversed(flags) if flag.startswith(f"{AUTOTUNE}=")), None)
    if JOB["needs_autotuning"] and level == f"{AUTOTUNE}=0":
        wanted.setdefault(AUTOTUNE, f"{AUTOTUNE}=3")
    if wanted:
        others = (flag for flag in flags if flag.partition("=")[0] not in wanted)
        os.environ["XLA_FLAGS"] = " ".join([*others, *wanted.values()])


def report(kind: str, value: object = None) -> None:
    """Tell the launcher. One short write, so that no other output comes between its parts."""
    os.write(1, f"{JOB['mark']}{json.dumps([kind, value])}\n".encode())


def report_variables() -> None:
    for name in sorted(os.environ):
        if name.startswith(tuple(JOB["reported"])):
            report("variable", [name, os.environ[name]])
    report("variables-end")


def sibling(name: str) -> types.ModuleType:
    """The scripts in this folder are a package, so that they can import each other."""
    package = sys.modules.setdefault("rocm_jax_scripts", types.ModuleType("rocm_jax_scripts"))
    package.__path__ = [str(HERE)]
    return importlib.import_module(f"rocm_jax_scripts.{name}")


@functools.cache
def patch_maxtext() -> None:
    if JOB["copies"]:
        sibling("feed").apply(JOB["copies"])
    if JOB["base"]:
        sibling("published").apply(JOB["base"], JOB["base_folder"])
    sibling("patches").apply(JOB, report)
    sibling("monitoring").apply(JOB, report)
    # Primus never has absl parse its flags, and from 0.2.18 Grain reads one as it starts a worker.
    if JOB["primus"] and (flags := sys.modules.get("absl.flags")):
        flags.FLAGS.mark_as_parsed()


class ImportWatcher:
    """Finds no module. Primus is done when MaxText is imported, and JAX imports plugins as XLA starts."""

    def find_spec(self, name: str, path: object = None, target: object = None) -> None:
        if name in ("maxtext", JOB["trainer"]):
            settle_variables()
        if name in (JOB["trainer"], "jax_plugins"):
            report_variables()
        if name == JOB["trainer"]:
            if not multiprocessing.parent_process():
                patch_maxtext()
            gc.freeze()
            gc.set_threshold(*GC_THRESHOLDS)


def keep_sigterm_for_jax() -> None:
    """JAX's handler for SIGTERM makes MaxText save and stop. Grain's workers must live until then.

    They inherit the block on the signal, which one thread of this process lifts for itself.
    """

    def receive() -> None:
        signal.pthread_sigmask(signal.SIG_UNBLOCK, [signal.SIGTERM])
        threading.Event().wait()

    # Started later, for the first worker, this helper process would lift the block.
    multiprocessing.resource_tracker.ensure_running()
    signal.pthread_sigmask(signal.SIG_BLOCK, [signal.SIGTERM])
    threading.Thread(target=receive, daemon=True).start()


def join_other_cpus() -> None:
    """MaxText itself can do this only under Kubernetes."""
    importlib.import_module("jax").distributed.initialize(
        os.environ["JAX_COORDINATOR_ADDRESS"],
        num_processes=int(os.environ["NNODES"]),
        process_id=int(os.environ["NODE_RANK"]),
        cluster_detection_method="deactivate",
    )


def main() -> None:
    gc.set_threshold(GC_THRESHOLD_WHILE_IMPORTING)
    sys.path[0] = os.getcwd()
    sys.meta_path.insert(0, ImportWatcher())
    sibling("stacks").offer(HERE)
    if JOB["saves_on_sigterm"]:
        keep_sigterm_for_jax()
    if JOB["joins_cpus"]:
        join_other_cpus()
    try:
        run_trainer()
    finally:
        # Python's exit would send them SIGTERM, and wait for ever.
        if JOB["saves_on_sigterm"]:
            for worker in multiprocessing.active_children():
                worker.kill()


def run_trainer() -> None:
    if JOB["primus"]:
        # Only a hook knows this option. Primus would hand it to MaxText, which refuses it.
        at = sys.argv.index("--patch_args")
        del sys.argv[at : at + 2]
        runpy.run_path("primus/cli/main.py", run_name="__main__")
    else:
        runpy.run_module(JOB["trainer"], run_name="__main__", alter_sys=True)


if __name__ == "__main__":
    main()
