"""What --data promises for any tokenizer and batch, on the real encoder and batches, without MaxText."""

import json
import tempfile
from collections import Counter
from pathlib import Path

import numpy as np
from hypothesis import given, settings
from hypothesis import strategies as st

from rocm_jax_install.training.corpus import Corpus
from rocm_jax_install.training.in_venv import batches, copies, packing
from rocm_jax_install.training.in_venv.encoding import Encoder
from rocm_jax_install.training.in_venv.readers import Ids, Text
from rocm_jax_install.training.in_venv.tokenizer import Tokenizer

# Ids are few, so that 0 (the padding), the start and the end also stand within documents.
IDS = st.integers(0, 5)
TEXTS = st.lists(IDS, min_size=1, max_size=40)
LABELLED = st.lists(st.tuples(IDS, st.booleans()), min_size=1, max_size=12)


def copy(folder, documents, start, end, length, most=8, shuffles=True):
    tokenizer = Tokenizer("digits", "huggingface", 6, lambda text: list(map(int, text)), [start], [end])
    chunks = [Encoder(tokenizer, length, add_bos=True, add_eos=True).encode([each]) for each in documents]
    answer = copies.write(chunks, folder / batches.IDS, folder / batches.DOCUMENTS)
    answer |= packing.pack(folder, length, most, shuffles)
    (folder / "copy.json").write_text(json.dumps({"format": batches.FORMAT, "answer": answer}))
    return Corpus.of({**answer, "commits": {}})


def predictions(ids, is_target, length):
    """Each target, with all that it is predicted from: its document, back to the last cut."""
    return [
        (tuple(ids[(place - 1) // length * length : place]), ids[place])
        for place in range(1, len(ids))
        if is_target[place]
    ]


def trained_on(batch):
    """The same, as attention and the loss see a batch."""
    for row in range(len(batch["inputs"])):
        inputs, segments = batch["inputs"][row], batch["inputs_segmentation"][row]
        for place in np.flatnonzero(batch["targets_segmentation"][row]):
            seen = np.flatnonzero(segments[: place + 1] == segments[place])
            assert segments[place] and list(batch["inputs_position"][row][seen]) == list(range(len(seen)))
            yield tuple(inputs[seen].tolist()), int(batch["targets"][row][place])


@settings(max_examples=80)
@given(
    texts=st.lists(TEXTS, min_size=1, max_size=12),
    labelled=st.lists(LABELLED, max_size=4),
    ends=st.tuples(IDS, IDS),
    length=st.integers(1, 24),
    most=st.integers(1, 6),
    nodes=st.integers(1, 4),
    per_device=st.sampled_from([0.25, 0.5, 1, 2, 3]),
    accumulation=st.integers(1, 3),
    seed=st.none() | st.integers(0, 9),
)
def test_each_token_is_a_target_once_an_epoch_and_sees_only_its_document(
    texts, labelled, ends, length, most, nodes, per_device, accumulation, seed
):
    (start, end), documents, wanted = ends, [], Counter()
    for ids in texts:
        documents.append(Text("".join(map(str, ids))))
        # What the text spells out is not added again.
        whole = ids if ids[0] == start else [start, *ids]
        whole = whole if whole[-1] == end and whole != [start] else [*whole, end]
        wanted.update(predictions(whole, [True] * len(whole), length))
    for pairs in labelled:
        ids, is_target = map(list, zip(*pairs, strict=True))
        documents.append(Ids("a row", ids, [each if counts else -100 for each, counts in pairs]))
        if len(ids) <= length + 1 or all(is_target[1:]):
            wanted.update(predictions(ids, is_target, length))

    # MaxText's arithmetic, on nodes of four devices.
    micro = int(4 * nodes * per_device)
    loaded = max(micro, 4 * nodes) * accumulation
    with tempfile.TemporaryDirectory() as folder:
        corpus = copy(Path(folder), documents, start, end, length, most, shuffles=seed is not None)
        assert corpus.targets == wanted.total()
        assert corpus.documents + sum(corpus.left_out.values()) == len(documents)
        source = batches.Batches(Path(folder), micro * accumulation, length, seed)
        steps = corpus.steps(micro * accumulation)
        for epoch in (0, 3):
            found = Counter()
            for step in range(epoch * steps, (epoch + 1) * steps):
                batch, share = source.read(step, range(loaded)), loaded // nodes
                shares = [source.read(step, range(at, at + share)) for at in range(0, loaded, share)]
                for column, rows in batch.items():
                    assert np.array_equal(rows, np.concatenate([each[column] for each in shares]))
                # Under accumulation, a step without targets would divide by zero.
                assert batch["targets_segmentation"].any()
                assert batch["inputs_segmentation"].max(axis=1).min() >= 1
                assert batch["inputs_segmentation"].max() <= corpus.segments <= most
                for part in range(accumulation):
                    kept = {column: rows[part::accumulation][:micro] for column, rows in batch.items()}
                    found.update(trained_on(kept))
            assert found == wanted


@given(st.integers(1, 3000), st.text(max_size=3))
def test_the_shuffle_is_a_permutation(size, key):
    assert sorted(batches.shuffled(range(size), size, key)) == list(range(size))


def test_the_order_of_a_stored_run_never_changes():
    assert batches.shuffled(range(8), 1000, "seed 0, epoch 0").tolist() == [
        270,
        259,
        212,
        520,
        341,
        890,
        427,
        229,
    ]


def test_rows_are_nearly_full_and_each_epoch_and_seed_has_its_own_order(tmp_path):
    sizes = np.random.default_rng(0).lognormal(4.5, 1, 3000).astype(int) + 1
    corpus = copy(tmp_path, [Text("3" * size) for size in sizes], 1, 2, length=512, most=32)
    assert corpus.filled > 0.98
    first, other = (batches.Batches(tmp_path, 64, 512, seed) for seed in (0, 1))
    orders = [first.rows(0), first.rows(first.steps_per_epoch), other.rows(0)]
    assert len({*orders[0], *orders[1], *orders[2]}) > 150
    sizes = {len(first.rows(step)) for step in range(first.steps_per_epoch)}
    assert max(sizes) - min(sizes) <= 1
