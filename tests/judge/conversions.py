"""Usage: python conversions.py FOLDER NAME...

Runs in the generation's Python, on the models of tiny_models.py. Prints the largest error of each one's
logits against transformers': as it is converted, and with each rule of its table broken.
"""

import json
import logging
import sys
from dataclasses import replace
from pathlib import Path

import numpy as np

sys.path.insert(0, str(Path(__file__).parents[2] / "installer"))

from rocm_jax_install.training.in_venv import families, model_config, proof, published, reference, weights


def faults(rule, read):
    """Its array with each thing wrong that the rule gets right."""
    right = published.stacked(rule, read, np.float32, 1)
    yield "order", published.stacked(rule, lambda name: read(name)[::-1], np.float32, 1)
    if rule.layers and len(rule.layers) > 1:
        yield "layers", right[:, ::-1]
    if rule.experts:
        yield "experts", right[::-1]
    if rule.inputs:
        yield (
            "transposing",
            published.stacked(rule, lambda name: read(name).reshape(rule.their_shape[::-1]).T, np.float32, 1),
        )
    if rule.scale != 1:
        yield "scale", published.stacked(replace(rule, scale=1.0), read, np.float32, 1)
    if rule.interleaves:
        yield "interleaving", published.stacked(replace(rule, interleaves=False), read, np.float32, 1)


def errors(folder):
    model, given = weights.Published({"title": folder.name, "folder": folder}), np.load(f"{folder}.npz")
    read, rules = model.open().read, families.rules_for(model.options)
    maxtext = proof.maxtext_model(model.options, model_config.rope_scaling(model.config))
    arrays = proof.arrays_of(model.options, read)

    def error(**changed):
        return float(
            np.abs(maxtext(arrays | changed, given["ids"], given["positions"]) - given["logits"]).max()
        )

    plain = reference.Model(model.config, lambda name: read(name).astype(np.float32))
    logits = [plain.logits(plain.hidden(ids, given["positions"][0], {})) for ids in given["ids"]]
    return {
        "maxtext": error(),
        "reference": float(np.abs(logits - given["logits"]).max()),
        "broken": {
            f"{rule.ours}: {fault}": error(**{rule.ours: array})
            for rule in rules
            for fault, array in faults(rule, read)
        },
        "round trip": [
            name
            for rule in rules
            for _, name in rule.tensors()
            if not np.allclose(
                rule.from_maxtext(rule.to_maxtext(read(name))).astype("f"), read(name).astype("f"), 1e-6
            )
        ],
    }


logging.disable()
print(json.dumps({name: errors(Path(sys.argv[1], name)) for name in sys.argv[2:]}))
