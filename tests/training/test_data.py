"""--data and --tokenizer: the copies that `train` makes, against what the tokenizers' own libraries give."""

import bz2
import csv
import gzip
import io
import json
import lzma
import os
import pydoc_data.topics
import re
import shutil
import signal
import subprocess
import sys

import numpy as np
import pytest

import cli
import users
from clusters import Lab, without_network
from sites import Running, wait_for

pytestmark = pytest.mark.xdist_group("cpu")
TEXTS = ["One, with é and ☃.", 'Two\n"lines".', "NA", "Three " * 50]
ROWS = "".join(json.dumps({"id": 1, "text": text}) + "\n" for text in TEXTS)
HUB = {name: value for name, value in os.environ.items() if name.startswith("HF_HUB_")}
LFS_POINTER = b"version https://git-lfs.github.com/spec/v1\noid sha256:0\nsize 1\n"
ENCODE = """
import json, sentencepiece, sysconfig
path = sysconfig.get_path("purelib") + "/maxtext/assets/tokenizers/tokenizer.llama2"
model = sentencepiece.SentencePieceProcessor(path)
print(json.dumps(model.encode(json.load(open(".texts")), add_bos=True, add_eos=True)))
"""
WRITE = """
import json, datasets, pyarrow.feather, zstandard
rows = datasets.Dataset.from_list(list(map(json.loads, open("a.jsonl"))))
rows.to_parquet("f.parquet")
pyarrow.feather.write_feather(rows.data.table, "h.arrow")
datasets.DatasetDict(train=rows, test=datasets.Dataset.from_dict({"text": ["No."]})).save_to_disk("saved")
open("g.jsonl.zst", "wb").write(b"".join(map(zstandard.compress, open("a.jsonl", "rb"))))
"""


def documents(copy):
    """The ids of each. One that is marked as no target is negative."""
    ids, ends = np.fromfile(copy / "ids.bin", "<u4").astype(int), np.fromfile(copy / "documents.bin", "<i8")
    return [each.tolist() for each in np.split(np.where(ids >> 31, (1 << 31) - ids, ids), ends[:-1])]


@pytest.fixture
def python(cpu_prefix, tmp_path):
    def python(script, *arguments, cwd=tmp_path):
        command = [cpu_prefix / "venv/bin/python", "-Bc", script, *arguments]
        env = cli.environment({"JAX_PLATFORMS": "cpu"})
        return subprocess.run(command, env=env, cwd=cwd, check=True, stdout=subprocess.PIPE, text=True).stdout

    return python


@pytest.fixture
def encoded(python, tmp_path):
    def encoded(texts):
        (tmp_path / ".texts").write_text(json.dumps(texts))
        return json.loads(python(ENCODE))

    return encoded


@pytest.fixture
def prepare(cpu_prefix, tmp_path):
    """--sbatch makes the copies, and starts nothing."""

    def prepare(*arguments, tokenizer="tokenizer.llama2", **options):
        words = ["llama2-7b", "--tiny", "--tokenizer", tokenizer, "--output", "run", "--prefix", cpu_prefix]
        words += ["--nodes", 1, "--sbatch", "--no-validate"]
        return cli.run("train", *words, *arguments, cwd=tmp_path, **options)

    prepare.prefix = cpu_prefix
    return prepare


def as_csv(**dialect):
    text = io.StringIO()
    csv.writer(text, **dialect).writerows([["id", "Text"], *([1, each] for each in TEXTS)])
    return text.getvalue()


def test_every_format_gives_the_same_documents(prepare, python, encoded, tmp_path):
    folder, ids = tmp_path / "my [data]", encoded(TEXTS)
    (folder / "deeper").mkdir(parents=True)
    contents = {
        "a.jsonl": ROWS.encode(),
        "b.json.gz": gzip.compress(ROWS.encode()),
        "c.JSONL.bz2": bz2.compress(ROWS.encode()),
        "d.ndjson.xz": lzma.compress(ROWS.encode()),
        "deeper/e.jsonl": ("\n" + ROWS + '{"text": null}\n').replace("\n", "\r\n").encode("utf-16"),
        "array.json": json.dumps([{"text": text} for text in TEXTS], indent=2).encode(),
        "excel.csv": as_csv(delimiter=";").encode("utf-8-sig"),
        "plain.csv": f"sep=,\n{as_csv()}".replace("id,", "id, ").replace("1,", "1, ").encode(),
        "tabs.tsv": as_csv(delimiter="\t").encode(),
        "ids.jsonl": "\n".join(json.dumps({"input_ids": each}) for each in ids).encode(),
        "README.md": b"Not data",
        ".hidden.jsonl": b"Not data",
    }
    for name, content in contents.items():
        (folder / name).write_bytes(content)
    python(WRITE, cwd=folder)
    said = prepare("--data", folder).stderr
    assert documents(tmp_path / "run/corpus/train") == ids * 14
    assert f"(56 documents, {14 * sum(map(len, ids)):,} tokens; left out: 1 empty)" in said
    assert "--data leaves out README.md" in said and "leaves out saved/test/data-00000-of-00001.arrow" in said


def test_a_long_text_is_one_document_with_the_ids_of_the_whole(prepare, encoded, tmp_path):
    book = "\n\n".join(pydoc_data.topics.topics.values())
    (tmp_path / "book.txt").write_text(book, "utf-8-sig", newline="\r\n")
    (tmp_path / "rows.jsonl").write_text(json.dumps({"body": book[:150_000]}))
    prepare("--data", "*.txt", "--eval-data", "rows.jsonl", "eval_data_columns=body")
    copied = documents(tmp_path / "run/corpus/train") + documents(tmp_path / "run/corpus/eval")
    assert copied == encoded([book, book[:150_000]])


def test_a_source_tree_is_read_once_whatever_links_it_has(prepare, encoded, tmp_path):
    texts = {"README.md": "# Tool", "v2/test_train.py": "import os\n" * 9, "v2/tool.c": "int main;"}
    (tmp_path / "tree/v2").mkdir(parents=True)
    for name, text in {**texts, "package.json": "{}", "../outside.txt": "Not data"}.items():
        (tmp_path / "tree" / name).write_text(text)
    for name, target in {
        "latest": "v2",
        "v2/loop": ".",
        "v2/up": "..",
        "out": "..",
        "z.c": "v2/tool.c",
    }.items():
        (tmp_path / "tree" / name).symlink_to(target)
    prepare("--data", "tree", "--data", "tree/**/*.c")
    assert documents(tmp_path / "run/corpus/train") == encoded(list(texts.values()))


def test_what_is_evaluated_is_not_trained_on(prepare, encoded, tmp_path):
    (tmp_path / "run/mine").mkdir(parents=True)
    for name in ("a", "held", "validation"):
        (tmp_path / f"run/mine/{name}.jsonl").write_text(json.dumps({"text": name}))
    said = prepare("--data", "run", "--eval-data", "run/mine/held.jsonl").stderr
    assert "leaves out what is in --eval-data: held.jsonl" in said
    assert documents(tmp_path / "run/corpus/train") == encoded(["a"])


def test_labels_choose_the_targets_and_no_answer_is_parted_from_its_prompt(prepare, tmp_path):
    rows = [
        {"input_ids": [5, 6, 7, 0], "labels": [-100, -100, 7, -100], "attention_mask": [1, 1, 1, 0]},
        {"input_ids": [5, 6], "labels": [-100, -100]},
        {"input_ids": [5] * 99, "labels": [-100] * 98 + [5]},
    ]
    (tmp_path / "a.json").write_text(json.dumps(rows))
    said = prepare("--data", "a.json").stderr
    assert documents(tmp_path / "run/corpus/train") == [[-5, -6, 7]]
    assert "left out: 1 with nothing to predict, 1 with a prompt and over 64 tokens" in said


def test_the_steps_follow_from_the_epochs(prepare, tmp_path):
    (tmp_path / "a.jsonl").write_text(ROWS * 5)
    words = ["--data", "a.jsonl", "packing=false", "max_target_length=128", "per_device_batch_size=3"]

    def planned(*more, expect=0):
        train = ["train", "llama2-7b", "--tiny", "--tokenizer=tokenizer.llama2", "--dry-run", "--no-validate"]
        done = cli.run(*train, "--prefix", prepare.prefix, *words, *more, cwd=tmp_path, expect=expect)
        return done.stdout + done.stderr

    assert "Steps: 7, " in planned()
    assert "Steps: 10, " in planned("--epochs", 2.5, "gradient_accumulation_steps=2")
    assert "Epochs: 3, at 7 steps each" in planned("steps=21")
    assert "--epochs sets steps itself" in planned("--epochs=2", "steps=3", expect=2)
    assert "lasts for 14 of the 21 steps" in planned("steps=21", "num_epoch=2", expect=2)
    assert "would be ignored" in planned("grain_worker_count=2", expect=2)


def test_a_full_disk_is_named(prepare, tmp_path):
    (tmp_path / "a.jsonl").write_text(ROWS * 3000)
    (tmp_path / "run").mkdir()
    small = [
        "unshare",
        "--map-root-user",
        "--mount",
        "sh",
        "-c",
        'mount -t tmpfs -o size=1M x run && "$@"',
        "sh",
    ]
    said = prepare("--data", "a.jsonl", wrapper=small, expect=1).stderr
    assert f"--data does not fit on the disk that holds {tmp_path}/run" in said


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
        ("a.jsonl", ROWS.encode() + b'{"text": "cut', "a.jsonl, line 5: this is not JSON"),
        ("a.jsonl", b'{"text": 1}\n', "`text` holds int, not text"),
        ("a.jsonl", b'{"input_ids": [1, 32000]}', "and the tokenizer only 32,000 ids"),
        ("a.jsonl", b'{"messages": [{"role": "user", "content": "x"}]}', "has no chat template"),
        ("a.jsonl", b'{"conversations": [{"from": "bard", "value": "x"}]}', "has the role `bard`"),
        ("a.txt", LFS_POINTER, "Run `git lfs pull`"),
        ("a.txt.zst", bytes.fromhex("28b52ffd0058190000616263"[:-2]), "Cannot read "),
        ("a.csv", b"text\nOne, two\n", "a.csv, line 2 has 2 cells, and the header 1"),
        ("a.jsonl.gz", gzip.compress(ROWS.encode())[:-20], "Cannot read "),
        ("a.parquet", b"not parquet", "Cannot read "),
        ("a.txt", "café au lait".encode("latin-1"), "is not UTF-8 text"),
        ("a.docx", b"text\nx\n", "has no data in a format that we read"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_bad_data_is_refused_and_leaves_nothing(prepare, tmp_path, name, content, words):
    if content is not None:
        (tmp_path / name).write_bytes(content)
    assert words in prepare("--data", name, expect=2).stderr
    assert not (tmp_path / "run").exists()


def test_a_data_set_on_the_hub_comes_whole_from_one_commit(prepare, encoded, tmp_path):
    (tmp_path / "hub/v1").mkdir(parents=True)
    (tmp_path / "hub/v1/train.jsonl").write_text('{"text": "Earlier."}')
    (tmp_path / "hub/train.jsonl.gz").write_bytes(gzip.compress(ROWS.encode()))
    (tmp_path / "hub/validation.jsonl").write_text('{"text": "Held out."}\n')
    words, options = ["--data", "owner/corpus", "--eval-data", "owner/corpus"], {"env": {"HOME": tmp_path}}
    hub = [*without_network(), sys.executable, cli.ROOT / "tests/standins/cluster/hub.py", tmp_path / "hub"]
    copy, (earlier, held_out, *texts) = (
        tmp_path / "run/corpus/train",
        encoded(["Earlier.", "Held out.", *TEXTS]),
    )

    assert "commit aaaaaaaaaaaa" in prepare(*words, wrapper=hub, **options).stderr
    assert (documents(copy), documents(copy.with_name("eval"))) == (texts, [held_out])
    assert not (tmp_path / "run/cache").exists()
    assert "copying" not in prepare(*words, wrapper=without_network(), **options).stderr

    prepare("--data", "owner/corpus@v1", wrapper=hub, **options)
    assert documents(copy) == [earlier]
    assert json.loads((copy / "copy.json").read_text())["answer"]["commits"] == {"owner/corpus@v1": "b" * 40}
    for name, words in {
        "owner/absent": "Cannot read owner/absent",
        "owner/corpus@v2": "no such branch",
    }.items():
        assert words in prepare("--data", name, wrapper=hub, expect=2, **options).stderr

    download = [prepare.prefix / "venv/bin/hf", "download", "--repo-type", "dataset", "owner/corpus"]
    subprocess.run([*hub, *download], env=cli.environment({"HOME": tmp_path}), check=True)
    offline = prepare("--data", "owner/corpus", wrapper=without_network(), **options)
    assert "The Hub is out of reach" in offline.stderr and documents(copy) == texts


def test_a_bare_tokenizer_file_is_taken_as_it_encodes_or_refused(prepare, tmp_path):
    """Its id 0 is a word, it has no pad token, and it asks for a truncation that would lose text."""
    vocabulary = {"a": 0, "b": 1, "<s>": 2, "</s>": 3}
    bare = {
        "version": "1.0",
        "added_tokens": [],
        "truncation": {"max_length": 3, "stride": 0, "strategy": "LongestFirst", "direction": "Right"},
        "pre_tokenizer": {"type": "Whitespace"},
        "model": {"type": "WordLevel", "vocab": vocabulary, "unk_token": "b"},
    }
    (tmp_path / "a.txt").write_text("a b a a b")
    (tmp_path / "tokenizer.json").write_text(json.dumps(bare))
    refused = prepare("--data", "a.txt", tokenizer="tokenizer.json", expect=2)
    assert "names no token for the end of a document" in refused.stderr
    bare["post_processor"] = {"type": "BertProcessing", "cls": ["<s>", 2], "sep": ["</s>", 3]}
    (tmp_path / "tokenizer.json").write_text(json.dumps(bare))
    prepare("--data", "a.txt", tokenizer="tokenizer.json")
    assert documents(tmp_path / "run/corpus/train") == [[2, 0, 1, 0, 0, 1, 3]]


def test_answers_are_found_where_a_template_rewrites_them_later(prepare, tmp_path):
    """As Qwen3's does, this one gives only the last answer a thought. It ends each turn with `next`."""
    words = ["<end>", "user", "assistant", "think", "next", "q", "a"]
    model = {"type": "WordLevel", "vocab": {word: at for at, word in enumerate(words)}, "unk_token": "q"}
    template = (
        "{% for m in messages %}{{ m.role }} {% if loop.last and m.role == 'assistant' %}think {% endif %}"
        "{{ m.content }} <end> {% if not loop.last or add_generation_prompt %}next {% endif %}{% endfor %}"
        "{% if add_generation_prompt %}assistant {% endif %}"
    )
    turns = [{"role": "user", "content": "q"}, {"role": "assistant", "content": "a a"}] * 2
    contents = {
        "tokenizer.json": {"added_tokens": [], "pre_tokenizer": {"type": "WhitespaceSplit"}, "model": model},
        "tokenizer_config.json": {"eos_token": "<end>", "pad_token": "<end>", "chat_template": template},
        "../chat.jsonl": {"messages": turns},
    }
    (tmp_path / "model").mkdir()
    for name, content in contents.items():
        (tmp_path / "model" / name).write_text(json.dumps(content))
    prepare("--data", "chat.jsonl", tokenizer="model")
    marked = np.fromfile(tmp_path / "run/corpus/train/ids.bin", "<u4").tolist()
    text = " ".join(words[each % (1 << 31)] if each >> 31 else words[each].upper() for each in marked)
    assert text == "user q <end> next assistant A A <END> next user q <end> next assistant THINK A A <END>"


def test_each_layout_of_a_conversation_teaches_the_same_answers(prepare, tiny_models, tmp_path):
    system, asked, answer = "Be brief.", "Add these.\n\n1 and 2", "Three, naïvely."
    messages = [{"role": "system", "content": system}, {"role": "user", "content": asked}]
    messages.append({"role": "assistant", "content": answer})
    shared = [{"from": "human", "value": asked}, {"from": "gpt", "value": answer}]
    in_parts = [{**each, "content": [{"type": "text", "text": each["content"]}]} for each in messages]
    alpaca = {"instruction": "Add these.", "input": "1 and 2", "output": answer, "system": system}
    rows = [{"messages": messages, "prompt": asked}, {"messages": in_parts}, {**alpaca, "text": "Not this."}]
    rows += [
        {"conversations": shared, "system": system},
        {"prompt": messages[:2], "completion": messages[2:]},
    ]
    rows += [
        {"prompt": asked, "completion": answer},
        {"prompt": messages + messages[1:2], "completion": messages[2:]},
    ]
    rows += [{"prompt": "long " * 40, "completion": answer}, {**alpaca, "output": ""}]
    (tmp_path / "a.jsonl").write_text("\n".join(map(json.dumps, rows)))
    with (tmp_path / "b.csv").open("w") as file:
        csv.writer(file).writerows([["Messages"], [json.dumps(messages)]])
    words = ["--data=a.jsonl", "--data=b.csv", "max_target_length=160"]
    said = prepare(*words, tokenizer=tiny_models / "llama-2").stderr
    assert "1 with a prompt and over 160 tokens (max_target_length), 1 with nothing to predict" in said
    found = documents(tmp_path / "run/corpus/train")
    assert len(found) == 8 and all(each == found[0] for each in (*found[1:5], found[7]))
    # The tokenizer has an id for each byte, and 259 ends a turn. 0 is not in these texts.
    targets = [[each for each in document if each > 0] for document in found]
    assert all(each == targets[0] for each in targets)
    assert len(targets[0]) == len(answer.encode()) + 1 and targets[0][-1] == 259


def test_without_a_template_a_completion_follows_its_prompt(prepare, encoded, tmp_path):
    (tmp_path / "a.jsonl").write_text(json.dumps({"prompt": "Two and two:", "completion": " four"}))
    prepare("--data", "a.jsonl")
    (whole,) = encoded(["Two and two: four"])
    assert documents(tmp_path / "run/corpus/train") == [[-each for each in whole[:-2]] + whole[-2:]]


def test_a_tokenizers_type_comes_from_its_contents(prepare, cpu_prefix, tmp_path):
    shipped = next(cpu_prefix.glob("venv/lib/*/site-packages/maxtext/assets/tokenizers"))
    (tmp_path / "tokenizer.model").symlink_to(shipped / "tokenizer_llama3.tiktoken")
    (tmp_path / "a.txt").write_text("Hello world!")
    prepare("--data", "a.txt", tokenizer="tokenizer.model")
    assert documents(tmp_path / "run/corpus/train") == [[128000, 9906, 1917, 0, 128001]]
    assert (tmp_path / "run/tokenizer/tokenizer.tiktoken").exists()
    (tmp_path / "notes.model").write_text("not a tokenizer at all")
    assert "neither a SentencePiece nor a tiktoken" in prepare(tokenizer="notes.model", expect=2).stderr


def losses(folder, name="learning/loss"):
    rows = map(json.loads, (folder / "metrics.jsonl").read_text().splitlines())
    return {int(row["step"]): row[name] for row in rows if name in row}


def test_a_run_goes_from_two_nodes_to_one_and_keeps_to_its_data(cpu_prefix, encoded, tmp_path):
    source, run = tmp_path / "a.jsonl", tmp_path / "run"
    texts = [text[: 30 + 25 * number] for number, text in enumerate(pydoc_data.topics.topics.values())][:12]
    rows = [json.dumps({"text": text}) for text in texts]
    source.write_text("\n".join(rows))
    words = ["llama2-7b", "--tiny", "--data", source, "--tokenizer=tokenizer.llama2", "steps=2"]
    words += ["checkpoint_period=100", "--prefix", cpu_prefix, "--output", run, "--no-validate"]
    with Lab(tmp_path) as lab:
        lab.run("train", *words, *lab.engines["ssh"])

        def resume(*arguments, **options):
            return lab.run("train", "--output", run, "--dry-run", "--no-validate", *arguments, **options)

        assert "\nNodes: node[1-2]\n" in resume().stdout
        assert "needs a global batch of 2 sequences" in resume("per_device_batch_size=2", expect=2).stderr
        assert "packing: true then, false now" in resume("packing=false", expect=2).stderr
        resume("--data", shutil.copy(source, tmp_path / "same.jsonl"))
        source.write_text("\n".join(reversed(rows)))
        assert "goes on with the copy that it began with" in resume().stderr
        other = shutil.copy(source, tmp_path / "other.jsonl")
        assert "is not what this run began with" in resume("--data", other, expect=2).stderr
    shutil.rmtree(run / "corpus")
    alone = ["train", "llama2-7b", "--output", run, "--no-validate", "--epochs", 1]
    assert "gone or damaged, and its source has changed" in cli.run(*alone, expect=2).stderr
    source.write_text("\n".join(rows))
    said = cli.run(*alone).stderr
    assert "Resuming from the checkpoint of step 1." in said
    assert "gradient_accumulation_steps: 1 then, 2 now" in said
    targets = losses(run, "learning/total_weights")
    assert len(targets) > 3 and sum(targets.values()) == sum(len(ids) - 1 for ids in encoded(texts))


@pytest.mark.slow
@pytest.mark.parametrize(
    "data",
    [
        ["--data", "help.jsonl", "--tokenizer", "openai-community/gpt2"],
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

    rest = [f"steps={saved + 5}", "--no-validate"]
    done = cli.run("train", "--output", tmp_path / "stopped", *rest, cwd="/", env=HUB)
    assert f"Resuming from the checkpoint of step {saved}." in done.stderr
    cli.run(*words, "whole", *rest, cwd=tmp_path, env=HUB)
    whole = losses(tmp_path / "whole")
    assert 10.5 < whole[0] < 11.6
    # MaxText does not log the step that it saves when it is told to stop.
    del whole[saved]
    assert losses(tmp_path / "stopped") == pytest.approx(whole, abs=1e-4)
