"""Prints the token, and keeps a traceback to debug.log, as Primus does."""

import json
import os
import runpy
import sys
import traceback
from pathlib import Path

import yaml

sys.path.insert(0, str(Path(__file__).resolve().parents[2]))
from primus.backends import env_spec

config = yaml.safe_load(Path(sys.argv[sys.argv.index("--config") + 1]).read_text())
env_spec.apply(config)
if "--patch_args" in sys.argv:
    sys.exit("MAXTEXT CONFIG ERROR: 'patch_args' not in 'base_config', 'run_name'")
options = config["modules"]["pre_trainer"]["overrides"]
options |= options.pop("override_model", {})
rank = os.environ.get("NODE_RANK", "0")
log = Path(f"output/amd/root/{config['exp_name']}/logs/pre_trainer/rank-{rank}/debug.log")
log.parent.mkdir(parents=True)
log.write_text(f"hf_access_token : {os.environ.get('HF_TOKEN')}\n")
print(log.read_text(), f"experiment: {config['exp_name']}", sep="")
sys.argv[1:] = ["base.yml", *(f"{key}={json.dumps(value)}" for key, value in options.items())]
try:
    runpy.run_module("maxtext.trainers.pre_train.train", run_name="__main__")
except Exception:
    prefix = f"[20261225 08:28:24][root/amd][pre_trainer][ip-node][rank-{rank}/1][DEBUG]    "
    with log.open("a") as file:
        file.writelines(prefix + line for line in traceback.format_exc().splitlines(keepends=True))
    sys.exit(1)
