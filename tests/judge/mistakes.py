"""Usage: python mistakes.py FOLDER

Runs in the generation's Python. Prints the proof's error for a Llama with a tied head: converted rightly, and
with each of the mistakes that a loss or a top token can miss.
"""

import json
import logging
import sys
from dataclasses import replace
from pathlib import Path
from unittest import mock

sys.path.insert(0, str(Path(__file__).parents[2] / "installer"))

from rocm_jax_install.training.in_venv import families, proof, weights

logging.disable()
model = weights.describe(weights.Published({"title": "the model", "folder": sys.argv[1]}))
options, scaling = model["options"], model["rope_scaling"]


def error(scaling=scaling, **changes):
    return proof.answer({"folder": sys.argv[1], "options": options | changes, "rope_scaling": scaling})[
        "error"
    ]


found = {
    "right": error(),
    "normalised logits": error(normalize_embedding_logits=True),
    "RoPE's base": error(rope_max_timescale=options["rope_max_timescale"] * 2),
    "the norm's epsilon": error(normalization_layer_epsilon=options["normalization_layer_epsilon"] / 10),
}
with mock.patch.object(
    proof, "rules_for", lambda each: [replace(rule, scale=1) for rule in families.rules_for(each)]
):
    found["unscaled queries"] = error()
if scaling:
    found["RoPE's scaling"] = error(scaling={**scaling, "factor": 8.0})
print(json.dumps(found))
