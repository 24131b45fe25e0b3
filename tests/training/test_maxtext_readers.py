"""MaxText's own Grain pipeline, which runs that began under the first release use too, as its data ends."""

import json
import subprocess

import pytest

import cli
from clusters import Lab

pytestmark = pytest.mark.xdist_group("cpu")
WRITE = """
import json, sys, sysconfig, types
from array_record.python.array_record_module import ArrayRecordWriter
package = sys.modules["maxtext"] = types.ModuleType("maxtext")
package.__path__ = [sysconfig.get_path("purelib") + "/maxtext"]
from maxtext.input_pipeline.protos import example_pb2
writer = ArrayRecordWriter(sys.argv[1], "group_size:1")
for text in json.load(sys.stdin):
    example = example_pb2.Example()
    example.features.feature["text"].bytes_list.value.append(text.encode())
    writer.write(example.SerializeToString())
writer.close()
"""


def command(prefix, folder, texts):
    records = folder / "text.array_record"
    write = [prefix / "venv/bin/python", "-Bc", WRITE, records]
    env = cli.environment({"JAX_PLATFORMS": "cpu"})
    subprocess.run(write, input=json.dumps(texts), text=True, env=env, check=True)
    words = ["train", "llama2-7b", "--tiny", "--tokenizer=tokenizer.llama2", "--prefix", prefix]
    words += ["dataset_type=grain", f"grain_train_files={records}", "use_truncation=false"]
    return [*words, "--output", folder / "run", "--no-validate", "--json"]


def test_two_nodes_save_when_one_runs_out_of_data(cpu_prefix, tmp_path):
    texts = [f"{number} " + "word " * (500 if number == 0 else 50) for number in range(16)]
    words, run = command(cpu_prefix, tmp_path, texts), tmp_path / "run"
    with Lab(tmp_path) as lab:
        result = lab.run(*words, "steps=100", "grain_worker_count=0", *lab.engines["ssh"], expect=1).json
    last = result["last_step"]["step"]
    assert (result["ending"], result["checkpoint"]) == ("out-of-data", last) and 3 < last < 25
    assert any("Another rank has stopped reading" in log.read_text() for log in run.glob("rank-*.log"))
    alone = cli.run("train", "llama2-7b", "--output", run, "--dry-run", "--no-validate", expect=2)
    assert "nodes: 2 then, 1 now" in alone.stderr


def test_with_workers_a_run_goes_on_into_its_next_epoch(cpu_prefix, tmp_path):
    words = command(cpu_prefix, tmp_path, ["Three " * 50] * 8)
    ended = cli.run(*words, "grain_worker_count=1", "steps=20", expect=1).json
    assert (ended["ending"], ended["checkpoint"]) == ("out-of-data", ended["last_step"]["step"])
    resumed = cli.run("train", "num_epoch=9", "--output", tmp_path / "run", "--no-validate", "--json").json
    assert (resumed["resumed_from"], resumed["checkpoint"]) == (ended["checkpoint"], 19)
