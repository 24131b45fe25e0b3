import gzip
import os
import re
import subprocess
import sys

import pytest

from cli import DATA, run
from rocm_jax_install.base import process
from rocm_jax_install.logs.explain import add_causes, explain_lines
from rocm_jax_install.logs.signatures import catalogue

LOGS = DATA / "explain"
SAMPLES = [line.split("\t", 1) for line in (LOGS / "failures.tsv").read_text().splitlines()]
MISSING_RCCL = SAMPLES[0][1]
STEP = "completed step: 5, seconds: 1.0, TFLOP/s/device: 1.0, Tokens/s/device: 1.0, loss: 2.0"
TRACEBACK = ["Traceback (most recent call last):", '  File "train.py", line 7, in main', "    go()"]


def sample(name):
    return gzip.decompress((LOGS / f"{name}.log.gz").read_bytes()).decode()


def bundled(name):
    parts = re.split(r"(?m)^=== (\S+) (\S+)\n", gzip.decompress((LOGS / name).read_bytes()).decode())
    return {name: (id, text) for name, id, text in zip(parts[1::3], parts[2::3], parts[3::3], strict=True)}


def labelled(name):
    parts = re.split(r"(?m)^=== (.*?) \| (.*)\n", (LOGS / name).read_text())
    return list(zip(parts[1::3], parts[2::3], parts[3::3], strict=True))


WHOLE_LOGS = bundled("caused.txt.gz") | bundled("reported.txt.gz")
EXCERPTS = labelled("excerpts.txt")


def findings(*lines, expect=1):
    return run("explain", "--json", "-", input="\n".join(lines), expect=expect).json["findings"]


def ids(*lines):
    return [finding.id for finding in explain_lines(lines)]


@pytest.mark.parametrize(("id", "line"), SAMPLES, ids=[id for id, _ in SAMPLES])
def test_each_kind_is_recognised_behind_any_prefix(id, line):
    primus = " 3: [\x1b[32m20261225 08:28:23\x1b[0m][\x1b[36mrank-3/8\x1b[0m]\x1b[1m[INFO]     \x1b[0m\x1b[1m"
    assert ids(line.replace(" ", "\N{NO-BREAK SPACE}")) == ids(line)
    assert ids(line) == ids(f"{primus}{line}\x1b[0m") == ([] if id == "-" else [id])


def test_every_signature_has_a_sample():
    stand_alone = [each for each in catalogue().signatures if each.text and not each.needs]
    sampled = {id for id, _ in (*SAMPLES, *WHOLE_LOGS.values())} - {"-", "unknown"}
    sampled |= {label for _, label, _ in EXCERPTS} & {each.id for each in stand_alone}
    assert {each.id for each in stand_alone if each.role != "context"} == sampled


def test_signatures_name_only_what_exists():
    by_id = {each.id: each for each in catalogue().signatures}
    assert len(by_id) == len(catalogue().signatures)
    for each in by_id.values():
        named = {*each.needs, *each.unless, *each.after, *each.during.values(), each.until or each.id}
        assert named <= by_id.keys()
        values = dict.fromkeys(
            ["install", "step", "planned", "first", "last", *re.compile(each.pattern).groupindex], ""
        )
        for worded in (each, *map(by_id.get, each.during.values())):
            assert each.role == "context" or (
                worded.title.format_map(values) and worded.fix.format_map(values)
            )


@pytest.mark.parametrize("name", WHOLE_LOGS)
def test_whole_logs_give_their_cause_first_alone_and_behind_a_launcher(name):
    id, text = WHOLE_LOGS[name]
    expected = [] if id == "-" else [id]
    assert ids(*text.splitlines())[:1] == expected
    assert ids(*(f"3: {line}" for line in text.splitlines()))[:1] == expected


@pytest.mark.parametrize(
    ("name", "words"),
    [
        ("batch-not-divisible", "dimension 0 has size 19, which 4 devices"),
        ("jax-shard-map", "dimension 0 has size 6, which 4 devices"),
        ("mesh-product", "multiplies to 4, but the number of devices per slice is 8"),
        ("dmesg-uncorrectable", "GPU 0000:1c:00.0"),
        ("sbatch-refused", "Requested time limit is invalid"),
        ("maxtext-option", "no option stepz"),
    ],
)
def test_titles_carry_the_particulars(name, words):
    assert words in explain_lines(WHOLE_LOGS[name][1].splitlines())[0].title


def test_healthy_logs_raise_nothing():
    healthy = [LOGS / "maxtext-healthy.log.gz", LOGS / "tpu_dpo_qwen3_500steps.log.gz"]
    assert run("explain", "--json", *healthy).json["findings"] == []
    assert "reached step 9" in run("explain", healthy[0]).stdout


@pytest.mark.parametrize(
    ("name", "expected"),
    [
        ("maxtext-nan", ["nan-loss"]),
        ("rocm-no-device", ["no-visible-gpu"]),
        ("primus-gpu-job-on-cpu", ["cpu-backend"]),
        ("primus-te-missing-console", ["cpu-backend", "hidden-traceback"]),
    ],
)
def test_real_failures_are_found_beside_a_healthy_log(name, expected):
    found = run("explain", "--json", LOGS / "maxtext-healthy.log.gz", LOGS / f"{name}.log.gz", expect=1)
    assert [finding["id"] for finding in found.json["findings"]] == expected


def test_the_root_cause_comes_first_with_its_line_ranks_and_fix():
    lines = ["0: Barrier timed out", "0: rocm_plugin_extension not found"]
    lines += [f"{rank}: {MISSING_RCCL}" for rank in (5, 1, 2, 3)]
    shown = run("explain", input="\n".join(lines), expect=1).stdout.split("\n\n")
    assert [text.split(":")[0] for text in shown] == ["Cause", "Fault", "Symptom"]
    assert "librccl.so.1\n  at stdin:3, ranks 1-3, 5\n" in shown[0]
    assert "fix: Source PREFIX/env.sh" in shown[0]


def test_a_primus_folder_gives_up_its_hidden_traceback(tmp_path):
    for rank in (0, 1):
        folder = tmp_path / f"output/amd/me/tiny/logs/pre_trainer/rank-{rank}"
        folder.mkdir(parents=True)
        prefix = f"[20261225 08:28:24][me/amd][pre_trainer][ip-node1][rank-{rank}/2][DEBUG]    [-a.py:9] : "
        lines = ["Jax Backend: cpu", *TRACEBACK, "ModuleNotFoundError: No module named 'transformer_engine'"]
        (folder / "debug.log").write_text("".join(f"{prefix}{line}\n" for line in lines))
        (folder / "info.log").write_text(f"{prefix}{lines[0]}\n")
        (folder / "error.log").touch()
    first, second = run("explain", "--json", tmp_path / "output", expect=1).json["findings"]
    assert (first["id"], first["ranks"], first["line"]) == ("te-missing", [0, 1], 5)
    assert first["file"].endswith("rank-0/debug.log")
    assert (second["id"], second["count"]) == ("cpu-backend", 2)


def test_an_unknown_failure_shows_the_traceback_of_its_own_rank():
    ours = [f"1: {line}" for line in [*TRACEBACK, "KeyError: 'mesh'"]]
    peers = [f"0: {line}" for line in [*TRACEBACK, "JaxRuntimeError: DEADLINE_EXCEEDED: Barrier timed out"]]
    first, second = findings(*(line for pair in zip(ours, peers, strict=True) for line in pair))
    assert (first["id"], first["rank"], second["id"]) == ("unknown", 1, "peer-lost")
    assert first["traceback"] == [*TRACEBACK, "KeyError: 'mesh'"]
    assert "unknown" in first["title"]


def test_a_real_chained_traceback_keeps_the_first_exception():
    program = "try: {}['mesh']\nexcept KeyError as error: raise RuntimeError('training failed') from error"
    done = subprocess.run([sys.executable, "-c", program], capture_output=True, text=True)
    (finding,) = findings(done.stderr)
    assert "KeyError: 'mesh'" in finding["traceback"]
    assert finding["evidence"] == "RuntimeError: training failed"


def test_what_training_survives_is_not_the_cause():
    assert ids(*TRACEBACK, "KeyError: 1", "JAX detected proxy variable(s): http_proxy", STEP) == []
    assert "proxy" not in ids("JAX detected proxy variable(s) as distributed setup: no_proxy NO_PROXY")
    assert ids("No space left on device", STEP, *TRACEBACK, "KeyError: 1") == ["unknown", "disk-full"]
    assert ids(STEP, *TRACEBACK, "ModuleNotFoundError: No module named 'orbax'") == ["module-missing"]


def test_absences_are_noticed():
    assert ids(sample("maxtext-healthy").partition("completed step")[0]) == ["no-step"]
    assert findings("")[0]["id"] == "empty-log"


def test_silent_faults_depend_on_what_the_job_asked_for():
    ready = "JAX distributed ready: rank=0, world_size=2, devices=2, local_devices=1"
    assert ids("GPUS_PER_NODE=8", ready, STEP) == ["one-gpu-per-node"]
    assert ids("GPUS_PER_NODE=1", ready, STEP) == []
    assert ids("NNODES=16", "NCCL INFO Using network Socket", STEP) == ["tcp-fallback"]
    assert ids("NNODES=1", "NCCL INFO Using network Socket", STEP) == []


def test_a_system_library_comes_with_its_package():
    assert re.search("libnuma1|numactl-libs", explain_lines(["libnuma.so.1 => not found"])[0].fix)


def test_a_failed_command_gets_its_cause():
    with pytest.raises(process.CommandFailed) as failure:
        process.run([sys.executable, "-c", "import ctypes; ctypes.CDLL('libhipabsent.so.3')"], env={})
    add_causes(failure.value)
    assert "likely cause: The loader cannot find ROCm's libhipabsent.so.3" in failure.value.details


def test_secrets_and_control_codes_stay_out_of_the_answer():
    token = "hf_" + "a1" * 17
    shown = run("explain", input=f"\x1b[31mGatedRepoError\x1b[0m: token {token}\x07", expect=1).stdout
    assert "| GatedRepoError: token ***\n" in shown


def test_line_numbers_and_tracebacks_hold_across_blocks(tmp_path):
    padding = ["x" * 1023] * 1023
    lines = [*padding, *TRACEBACK, *["  " + "y" * 900] * 3, "KeyError: 1", "z" * 3_000_000 + " SIGSEGV"]
    (tmp_path / "log").write_text("\n".join(lines))
    found = run("explain", "--json", tmp_path / "log", expect=1).json["findings"]
    assert [(each["id"], each["line"]) for each in found] == [("unknown", 1030), ("segfault", 1031)]
    assert found[1]["evidence"].endswith("zzz SIGSEGV")


def test_bad_input_is_named(tmp_path):
    assert "No such file" in run("explain", tmp_path / "gone.log", expect=2).stderr
    os.mkfifo(tmp_path / "pipe.log")
    assert "no logs under" in run("explain", tmp_path, expect=2).stderr


def test_closed_standard_input_is_bad_input():
    closed = ["sh", "-c", 'exec "$@" <&-', "sh"]
    assert "standard input: it is closed" in run("explain", "-", wrapper=closed, expect=2).stderr


def test_a_status_code_without_advice_is_still_named():
    (finding,) = explain_lines(["INTERNAL: Failed to record event: hipError_t(400)"])
    assert finding.title == "The cause is unknown; HIP reported hipErrorInvalidHandle"


def test_public_failures_are_told_from_healthy_runs():
    misjudged = set()
    for thread, label, text in labelled("scored.txt"):
        found = explain_lines(text.splitlines())
        # JAX itself calls a plugin that cannot start a warning.
        alarms = [each for each in found if each.id != "cuda-plugin"]
        is_right = not alarms if label.startswith("healthy") else bool(found)
        if not is_right:
            misjudged.add(thread)
    # These end in an error, and only their threads tell that it did no harm. Either answer passes.
    assert misjudged <= {"ComputationalRadiationPhysics/picongpu#198", "jax-ml/jax#304"}


def test_an_absent_interface_is_named_from_the_debug_lines():
    chosen = "[trainer3]:node1:1958:1958 [3] NCCL INFO NCCL_SOCKET_IFNAME set by environment to eth2"
    family = "ncclSocketInit: connecting to address  with family 59936 is neither AF_INET(2) nor AF_INET6(10)"
    failed = "[trainer0|0]:ncclInternalError: Internal check failed."
    for error in f"[trainer0|0]:{family}", "NCCL WARN Bootstrap : no socket interface found":
        found = findings(chosen, failed, error)
        assert found[0]["title"].startswith("NCCL_SOCKET_IFNAME names eth2,")
        assert not any("NCCL_DEBUG" in each["fix"] for each in found)


@pytest.mark.parametrize(
    ("shown", "error", "asked_for"),
    [
        ("NCCL INFO Using network IB", "ncclSystemError: System call failed.", "NCCL_DEBUG=INFO"),
        ("NCCL INFO Using network IB", "NCCL WARN Something new failed", "NCCL_DEBUG=INFO"),
        ("NCCL INFO Using network IB", "Termination timeout for `all-reduce` exceeded", "NCCL_DEBUG=INFO"),
        ("hipGetDevice: Returned hipSuccess : ", "RuntimeError: HIP error: something new", "AMD_LOG_LEVEL=3"),
        ("HIP_VISIBLE_DEVICES=-1", "RuntimeError: No HIP GPUs are available", "env | grep"),
    ],
)
def test_a_fix_does_not_ask_for_what_the_log_shows(shown, error, asked_for):
    assert asked_for in explain_lines([error])[0].fix
    assert asked_for not in explain_lines([shown, error])[0].fix


def test_refinements_name_only_what_exists():
    names = {each.id for each in catalogue().signatures} | {each.name for each in catalogue().components}
    for each in catalogue().refinements:
        values = dict.fromkeys(re.compile(catalogue()[each.given].pattern).groupindex, "")
        assert set(each.of) <= names and (each.title + each.fix).format_map(values)


@pytest.mark.parametrize(
    "line", ["hipErrorNoDevice", "INTERNAL: no supported devices found for platform ROCM"]
)
def test_without_a_device_the_likeliest_cause_comes_first_with_its_test(line):
    assert re.search(r"ls -l /dev/kfd.*rocminfo.*env \| grep VISIBLE_DEVICES", explain_lines([line])[0].fix)


def test_public_excerpts_give_the_right_answer_first():
    for thread, label, text in EXCERPTS:
        found = explain_lines(text.splitlines())
        assert (found[0].id == label or label in found[0].title) if found else label == "-", thread
        assert label != "-" or not found, thread
