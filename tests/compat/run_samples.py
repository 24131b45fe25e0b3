"""The commands that made the frozen run folders."""

from compat.samples import Sandbox

TEXT = [f"Sentence {number} says that {number} and one make {number + 1}." for number in range(4000)]
_SMALLEST = [
    "llama2-7b",
    "--tiny",
    "base_emb_dim=2",
    "base_mlp_dim=4",
    "head_dim=2",
    "base_num_decoder_layers=1",
]
FINISHED = [*_SMALLEST, "steps=6", "--restarts", "1", "max_num_checkpoints_to_keep=1"]
STOPPED = [*_SMALLEST, "--data", "text.jsonl", "--tokenizer", "tokenizer.llama2", "steps=500"]
STOPPED += ["weight_dtype=bfloat16", "checkpoint_period=1000", "max_num_checkpoints_to_keep=7"]


def sandbox_for_training(folder):
    """JAX's collectives on CPUs need a host name that resolves."""
    sandbox = Sandbox(folder)
    sandbox.wrapper += ["sh", "-c", 'hostname localhost && exec "$@"', "sh"]
    return sandbox
