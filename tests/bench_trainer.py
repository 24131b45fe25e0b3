"""Stands in for MaxText's trainer: logs like it, keeps checkpoints like it, and fails as `fault=` says."""

import json
import os
import sys
import time
from pathlib import Path

options = {key: value.strip('"') for key, _, value in (word.partition("=") for word in sys.argv[2:])}
rank, fault = os.environ["NODE_RANK"], options.get("fault", "")
if rank == "0":
    with open(os.environ["JAX_TEST_CALLS"], "a") as calls:
        config = Path(sys.argv[1]).read_text()
        calls.write(json.dumps({"config": config, "options": options, "variables": dict(os.environ)}) + "\n")
for name in ("per_device_batch_size", "max_target_length", "quantization", "steps"):
    print(f"Config param {name}: {options.get(name, '')}")
print(f"Num_devices: {int(os.environ['GPUS_PER_NODE']) * int(os.environ['NNODES']) - (fault == 'lost-gpu')}")

checkpoints = Path(options["base_output_directory"], options["run_name"], "checkpoints")
saving = options.get("enable_checkpointing") == "true"
saved = [int(path.name) for path in checkpoints.glob("*")] if saving and fault != "no-restore" else []
if saved:
    print("/jax/orbax/read/gbytes_per_sec: 1 GiB/s (time elapsed: 6.18 s) (per-host)")
for step in range(max(saved, default=-1) + 1, int(options["steps"])):
    if step == 3:
        if fault == "oom" or (fault == "second-node" and rank == "1"):
            print("RESOURCE_EXHAUSTED: Out of memory while trying to allocate 9 GiB")
            time.sleep(600)
        if fault == "early-exit":
            sys.exit(0)
        if fault == "wait" and not Path(os.environ["JAX_TEST_CALLS"]).with_name("go").exists():
            print("waiting")
            time.sleep(600)
    loss = (
        "nan" if fault == "nan" and step == 3 else f"{12 - step / 20 + (fault == 'jump' and bool(saved)):.3f}"
    )
    tokens = 1000 if os.environ["NNODES"] == "1" else 900
    print(
        f"completed step: {step}, seconds: 2.000, TFLOP/s/device: 523.000, "
        f"Tokens/s/device: {tokens}.000, loss: {loss}"
    )
    if saving and step % int(options["checkpoint_period"]) == 0 and fault != "no-save":
        (checkpoints / str(step)).mkdir(parents=True, exist_ok=True)
        print("[sync] Finished save in 11.09 seconds")
