"""--data and --tokenizer: the copies that `train` makes, read back with the real MaxText's libraries."""

import bz2
import gzip
import json
import lzma
import os
import pydoc_data.topics
import re
import shutil
import signal
import subprocess
import sys

import pytest

import cli
import users
from clusters import Lab, without_network
from sites import Running, wait_for

pytestmark = pytest.mark.xdist_group("cpu")
TEXTS = ["One, with é and ☃.", "Two\nlines.", "Three " * 50]
ROWS = "".join(json.dumps({"id": 1, "text": text}) + "\n" for text in TEXTS)
HUB = {name: value for name, value in os.environ.items() if name.startswith("HF_HUB_")}
READ_BACK = """
import glob, json, runpy, sys, sysconfig, types
from array_record.python.array_record_data_source import ArrayRecordDataSource
package = sys.modules["maxtext"] = types.ModuleType("maxtext")
package.__path__ = [sysconfig.get_path("purelib") + "/maxtext"]
from maxtext.input_pipeline.protos import example_pb2
source = ArrayRecordDataSource(sorted(glob.glob(sys.argv[1] + "/*.array_record")))
examples = (example_pb2.Example.FromString(source[index]) for index in range(len(source)))
print(json.dumps([each.features.feature[sys.argv[2]].bytes_list.value[0].decode() for each in examples]))
"""
WRITE = """
import json, sys, pyarrow, pyarrow.parquet, zstandard
pyarrow.parquet.write_table(pyarrow.Table.from_pylist(list(map(json.loads, open("a.jsonl")))), "f.parquet")
open("g.jsonl.zst", "wb").write(zstandard.compress(open("a.jsonl", "rb").read()))
"""


@pytest.fixture
def python(cpu_prefix, tmp_path):
    def python(script, *arguments, cwd=tmp_path):
        command = [cpu_prefix / "venv/bin/python", "-Bc", script, *arguments]
        env = cli.environment({"JAX_PLATFORMS": "cpu"})
        return subprocess.run(command, env=env, cwd=cwd, check=True, stdout=subprocess.PIPE, text=True).stdout

    return python


@pytest.fixture
def prepare(cpu_prefix, tmp_path):
    """--sbatch makes the copies, and starts nothing."""

    def prepare(*arguments, tokenizer="tokenizer.llama2", **options):
        words = ["llama2-7b", "--tiny", "--tokenizer", tokenizer, "--output", "run", "--prefix", cpu_prefix]
        words += ["--nodes", 1, "--sbatch", "--no-validate"]
        return cli.run("train", *words, *arguments, cwd=tmp_path, **options)

    return prepare


def test_every_format_gives_the_same_documents(prepare, python, tmp_path):
    folder = tmp_path / "my [data]"
    (folder / "deeper").mkdir(parents=True)
    contents = {
        "a.jsonl": ROWS.encode(),
        "b.json.gz": gzip.compress(ROWS.encode()),
        "c.JSONL.bz2": bz2.compress(ROWS.encode()),
        "d.ndjson.xz": lzma.compress(ROWS.encode()),
        "deeper/e.jsonl": ("\n" + ROWS + '{"text": null}\n').replace("\n", "\r\n").encode("utf-16"),
        "README.md": b"Not data",
        ".hidden.jsonl": b"Not data",
    }
    for name, content in contents.items():
        (folder / name).write_bytes(content)
    python(WRITE, cwd=folder)
    assert "--data leaves out README.md." in prepare("--data", folder).stderr
    assert json.loads(python(READ_BACK, "run/corpus/train", "text")) == TEXTS * 7


def test_long_text_is_cut_at_line_ends_and_none_is_lost(prepare, python, tmp_path):
    book = "".join(f"This is line {number} of a book.\n" for number in range(2000))
    (tmp_path / "book.txt").write_text(book, "utf-8-sig", newline="\r\n")
    (tmp_path / "rows.jsonl").write_text(json.dumps({"body": "x" * 10_000}))
    prepare("--data", "*.txt", "--eval-data", "rows.jsonl", "eval_data_columns=body")
    pieces = json.loads(python(READ_BACK, "run/corpus/train", "text"))
    assert "".join(pieces) == book
    assert len(pieces) > 10 and all(piece.endswith("\n") for piece in pieces)
    assert list(map(len, json.loads(python(READ_BACK, "run/corpus/eval", "body")))) == [4096, 4096, 1808]


def test_a_copy_is_made_again_only_if_its_source_changes(prepare, tmp_path):
    (tmp_path / "a.jsonl").write_text(ROWS)
    assert "copying" in prepare("--data", "a.jsonl").stderr
    assert "copying" not in prepare("--data", "./a.jsonl").stderr
    (tmp_path / "a.jsonl").write_text(ROWS * 2)
    assert "copying" in prepare("--data", "a.jsonl").stderr


def test_the_users_own_folders_are_never_replaced(prepare, tmp_path):
    (tmp_path / "a.jsonl").write_text(ROWS)
    for name in ("tokenizer", "corpus/train"):
        (tmp_path / "run" / name).mkdir(parents=True)
        (tmp_path / "run" / name / "mine.txt").write_text("mine")
        before = sorted((tmp_path / "run").rglob("*"))
        assert f"would replace {tmp_path}/run/{name}," in prepare("--data", "a.jsonl", expect=2).stderr
        assert sorted((tmp_path / "run").rglob("*")) == before
        shutil.rmtree(tmp_path / "run")

    prepare("--data", "a.jsonl")
    (tmp_path / "run/corpus/train/notes.txt").write_text("mine")
    (tmp_path / "a.jsonl").write_text(ROWS * 2)
    assert "corpus/train/notes.txt, which it did not make" in prepare("--data", "a.jsonl", expect=2).stderr


def test_a_refused_command_keeps_the_earlier_copies(prepare, tmp_path):
    (tmp_path / "a.jsonl").write_text(ROWS)
    prepare("--data", "a.jsonl")
    before = {path: path.stat().st_ino for path in (tmp_path / "run").rglob("*")}
    prepare("--data", "absent.jsonl", tokenizer="tokenizer_llama3.tiktoken", expect=2)
    assert {path: path.stat().st_ino for path in (tmp_path / "run").rglob("*")} == before


@pytest.mark.parametrize("mode", [0o600, 0o640, 0o644])
def test_a_copy_is_no_more_open_than_its_source(prepare, tmp_path, mode):
    with users.open_folder() as folder:
        (folder / "a.jsonl").write_text(ROWS)
        (folder / "a.jsonl").chmod(mode)
        prepare("--data", folder / "a.jsonl", umask=0o022)
    assert {path.stat().st_mode & 0o777 for path in (tmp_path / "run/corpus/train").iterdir()} == {mode}


@pytest.mark.parametrize(
    ("name", "content", "words"),
    [
        ("other.txt", None, "--data: there is no "),
        ("a.jsonl", b"\n \n", "The data is empty"),
        ("a.jsonl", b'{"body": "x", "id": 1}\n', "line 1 has no column `text`; it has: body, id"),
        ("a.jsonl", ROWS.encode() + b'{"text": "cut', "a.jsonl, line 4: this is not JSON"),
        ("a.jsonl", b'{"text": [1, 2]}\n', "`text` holds list, not text"),
        ("a.jsonl.gz", gzip.compress(ROWS.encode())[:-20], "Cannot read "),
        ("a.parquet", b"not parquet", "Cannot read "),
        ("a.txt", "café au lait".encode("latin-1"), "is not UTF-8 text"),
        ("a.csv", b"text\nx\n", "has no data in a format that we read"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_bad_data_is_refused_and_leaves_nothing(prepare, tmp_path, name, content, words):
    if content is not None:
        (tmp_path / name).write_bytes(content)
    assert words in prepare("--data", name, expect=2).stderr
    assert not (tmp_path / "run").exists()


def test_a_data_set_on_the_hub_is_fetched_once_with_its_splits(prepare, python, tmp_path):
    (tmp_path / "hub").mkdir()
    (tmp_path / "hub/train.jsonl").write_text(ROWS)
    (tmp_path / "hub/validation.jsonl").write_text('{"text": "Held out."}\n')
    words, options = ["--data", "owner/corpus", "--eval-data", "owner/corpus"], {"env": {"HOME": tmp_path}}
    hub = [*without_network(), sys.executable, cli.ROOT / "tests/standins/cluster/hub.py", tmp_path / "hub"]
    prepare(*words, wrapper=hub, **options)
    assert json.loads(python(READ_BACK, "run/corpus/train", "text")) == TEXTS
    assert json.loads(python(READ_BACK, "run/corpus/eval", "text")) == ["Held out."]
    assert "copying" not in prepare(*words, wrapper=without_network(), **options).stderr
    assert (
        "Cannot read owner/absent"
        in prepare("--data", "owner/absent", wrapper=hub, expect=2, **options).stderr
    )


def test_a_tokenizers_type_comes_from_its_contents(prepare, cpu_prefix, tmp_path):
    shipped = next(cpu_prefix.glob("venv/lib/*/site-packages/maxtext/assets/tokenizers"))
    (tmp_path / "tokenizer.model").symlink_to(shipped / "tokenizer_llama3.tiktoken")
    prepare(tokenizer="tokenizer.model")
    assert (tmp_path / "run/tokenizer/tokenizer.tiktoken").exists()
    (tmp_path / "notes.model").write_text("not a tokenizer at all")
    assert "neither a SentencePiece nor a tiktoken" in prepare(tokenizer="notes.model", expect=2).stderr


def losses(folder):
    rows = map(json.loads, (folder / "metrics.jsonl").read_text().splitlines())
    return {int(row["step"]): row["learning/loss"] for row in rows if "learning/loss" in row}


def test_two_nodes_save_when_one_runs_out_of_data_and_the_run_keeps_to_that_data(cpu_prefix, tmp_path):
    source, run = tmp_path / "a.jsonl", tmp_path / "run"
    rows = [
        json.dumps({"text": f"{number} " + "word " * (500 if number == 0 else 50)}) for number in range(16)
    ]
    source.write_text("\n".join(rows))
    words = ["llama2-7b", "--tiny", "--data", source, "--eval-data", source, "--tokenizer=tokenizer.llama2"]
    words += [
        "steps=100",
        "eval_interval=3",
        "--prefix",
        cpu_prefix,
        "--output",
        run,
        "--no-validate",
        "--json",
    ]
    with Lab(tmp_path) as lab:
        result = lab.run("train", *words, *lab.engines["ssh"], expect=1).json
        last = result["last_step"]["step"]
        assert (result["ending"], result["checkpoint"]) == ("out-of-data", last) and 3 < last < 25
        assert list(losses(run)) == list(range(last + 1))
        assert any("Another rank has stopped reading" in log.read_text() for log in run.glob("rank-*.log"))

        def resume(*arguments, **options):
            return lab.run("train", "--output", run, "--dry-run", "--no-validate", *arguments, **options)

        assert "\nNodes: node[1-2]\n" in resume().stdout
        assert "nodes: 2 then, 1 now" in resume("llama2-7b", expect=2).stderr
        assert "packing: true then, false now" in resume("packing=false", expect=2).stderr
        resume("--data", shutil.copy(source, tmp_path / "same.jsonl"))
        source.write_text("\n".join(reversed(rows)))
        assert "goes on with the copy that it began with" in resume().stderr
        other = shutil.copy(source, tmp_path / "other.jsonl")
        assert "is not what this run began with" in resume("--data", other, expect=2).stderr
        shutil.rmtree(run / "corpus")
        assert "gone or damaged, and its source has changed" in resume(expect=2).stderr
        source.write_text("\n".join(rows))
        assert f"Resuming from the checkpoint of step {last}." in resume().stdout


def test_with_workers_a_run_goes_on_into_its_next_epoch(cpu_prefix, tmp_path):
    """On GPUs, Grain reads in worker processes."""
    (tmp_path / "a.jsonl").write_text(ROWS * 8)
    words = ["--output", tmp_path / "run", "--no-validate", "--json"]
    first = ["llama2-7b", "--tiny", "--data=a.jsonl", "--tokenizer=tokenizer.llama2", "grain_worker_count=1"]
    ended = cli.run("train", *first, "steps=20", "--prefix", cpu_prefix, *words, cwd=tmp_path, expect=1).json
    assert (ended["ending"], ended["checkpoint"]) == ("out-of-data", ended["last_step"]["step"])
    resumed = cli.run("train", "num_epoch=9", *words).json
    assert (resumed["resumed_from"], resumed["checkpoint"]) == (ended["checkpoint"], 19)


@pytest.mark.slow
@pytest.mark.parametrize(
    "data",
    [
        ["--data", "help.jsonl", "--tokenizer", "openai-community/gpt2", "grain_worker_count=1"],
        [
            *("dataset_type=hf", "hf_path=json", "hf_train_files=help.jsonl"),
            *("tokenizer_path=openai-community/gpt2", "enable_checkpointing=true", "num_epoch=9"),
        ],
    ],
    ids=["ours", "hf"],
)
def test_real_text_goes_on_after_ctrl_c_as_if_nothing_had_happened(cpu_prefix, tmp_path, data):
    rows = (json.dumps({"text": text}) + "\n" for text in pydoc_data.topics.topics.values())
    (tmp_path / "help.jsonl").write_text("".join(rows))
    words = ["train", "llama2-7b", "--tiny", *data, "--prefix", str(cpu_prefix), "checkpoint_period=1000"]
    words += ["learning_rate_schedule_steps=500", "--output"]
    in_folder = ["env", "--chdir", str(tmp_path), *cli.PROGRAM]
    running = Running([*in_folder, *words, "stopped", "steps=500"], cli.environment(HUB), tmp_path / "log")
    wait_for(lambda: "step    2 " in running.output or running.poll() is not None, "the first steps", 600)
    running.send_signal(signal.SIGINT)
    assert running.wait(300) == 130, running.output
    saved = int(re.search(r"The last good checkpoint is of step (\d+)", running.output)[1])
    assert saved > 2

    done = cli.run("train", "--output", tmp_path / "stopped", f"steps={saved + 5}", cwd="/", env=HUB)
    assert f"Resuming from the checkpoint of step {saved}." in done.stderr
    cli.run(*words, "whole", f"steps={saved + 5}", cwd=tmp_path, env=HUB)
    whole = losses(tmp_path / "whole")
    assert 10.5 < whole[0] < 11.6
    # MaxText does not log the step that it saves when it is told to stop.
    del whole[saved]
    assert losses(tmp_path / "stopped") == pytest.approx(whole, abs=1e-4)
