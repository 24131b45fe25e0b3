"""Which files of a data set are read, for the layouts that the Hub's data sets have."""

import pytest

from rocm_jax_install.base.errors import BadInput
from rocm_jax_install.runs.folder import RunFolder
from rocm_jax_install.training import data_files, sources
from rocm_jax_install.training.data_files import Part

TRAIN, HELD_OUT = Part(is_training=True), Part(is_training=False)
CARD = """---
configs:
- config_name: small
  data_files:
  - {split: train, path: small/a-*}
  - {split: test, path: small/b.csv}
- config_name: large
  data_files: "large/**/*.csv"
---
"""
CONFIGS = "README.md small/a-1.csv small/b.csv large/c.csv large/more/d.csv"
SHARDS = "README.md dataset_infos.json load.py data/train-00000-of-00001.parquet data/test-0.parquet"


def choose(names, part, card=""):
    sizes = {name: 1 if name.endswith(".py") else 9 for name in names.split()}
    return " ".join(data_files.choose("it", sizes, card, part, strict=True))


@pytest.mark.parametrize(
    ("names", "part", "card", "chosen"),
    [
        (SHARDS, TRAIN, "", "data/train-00000-of-00001.parquet"),
        (SHARDS, HELD_OUT, "", "data/test-0.parquet"),
        ("train.csv dev.csv test.csv", HELD_OUT, "", "dev.csv"),
        ("wiki.train.txt wiki.valid.txt wiki.test.txt", TRAIN, "", "wiki.train.txt"),
        ("test-results.txt latest.txt notes.md", TRAIN, "", "test-results.txt latest.txt notes.md"),
        ("training/test.jsonl training/contest.jsonl", TRAIN, "", "training/contest.jsonl"),
        ("train_sft.csv train_gen.csv", Part(True, split="train_sft"), "", "train_sft.csv"),
        ("en/train.csv de/train.csv", Part(True, folder="en"), "", "en/train.csv"),
        (
            "train/data.arrow train/state.json train/cache-0123456789abcdef.arrow",
            TRAIN,
            "",
            "train/data.arrow",
        ),
        (CONFIGS, Part(True, config="small"), CARD, "small/a-1.csv"),
        (CONFIGS, Part(False, config="small"), CARD, "small/b.csv"),
        (CONFIGS, Part(True, config="large"), CARD, "large/c.csv large/more/d.csv"),
    ],
)
def test_only_the_wanted_part_is_read(names, part, card, chosen):
    assert choose(names, part, card) == chosen


@pytest.mark.parametrize(
    ("names", "part", "card", "words"),
    [
        (CONFIGS, TRAIN, CARD, "has several configurations: small, large"),
        (CONFIGS, Part(True, config="medium"), CARD, "has no configuration `medium`"),
        ("data.jsonl", HELD_OUT, "", "has no split `validation`; it has: train"),
        ("test.jsonl", TRAIN, "", "has no split `train`; it has: test"),
    ],
)
def test_nothing_else_stands_in_for_it(names, part, card, words):
    with pytest.raises(BadInput, match=words):
        choose(names, part, card)


def test_a_plain_folder_is_taken_whole_beside_options_for_another_source():
    part = Part(is_training=False, split="test_sft", config="large", folder="en")
    assert data_files.choose("it", {"a.csv": 1, "b.csv": 1}, "", part, strict=False) == ["a.csv", "b.csv"]


def test_what_cannot_be_read_is_refused(tmp_path, monkeypatch):
    (tmp_path / "closed").mkdir()
    (tmp_path / "a.txt").write_text("a")
    (tmp_path / "b.txt").symlink_to("gone")
    arguments = ("--data", [str(tmp_path)], TRAIN, RunFolder(tmp_path / "run"), ())
    with pytest.raises(BadInput, match=r"cannot read .*b\.txt: No such file"):
        sources.find(*arguments)
    (tmp_path / "b.txt").unlink()

    # No mode keeps root out, and the tests may run as root.
    def scandir(path, real=sources.os.scandir):
        if str(path).endswith("closed"):
            raise PermissionError(13, "Permission denied", path)
        return real(path)

    monkeypatch.setattr(sources.os, "scandir", scandir)
    with pytest.raises(BadInput, match=r"cannot read .*closed: Permission denied"):
        sources.find(*arguments)
