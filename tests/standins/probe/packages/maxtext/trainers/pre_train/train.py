"""Reports the losses in $LOSSES as MaxText does."""

import json
import os
import sys

settings = dict(argument.split("=", 1) for argument in sys.argv[2:])
for step, loss in enumerate(os.environ["LOSSES"].split()):
    with open(settings["metrics_file"], "a") as file:
        print(json.dumps({"learning/loss": float(loss), "step": step}), file=file)
