"""`report`: CVS's metrics and thresholds on real logs, and the files that it writes."""

import csv
import gzip
import html.parser
import io
import json
import re
import statistics
import subprocess
import sys
from xml.etree import ElementTree

import pytest

from cli import DATA, PROGRAM, environment, run

FILES = DATA / "acceptance"
DEEPSEEK = FILES / "maxtext" / "tpu_deepseek2_16b_10steps.log"
DPO = DATA / "explain" / "tpu_dpo_qwen3_500steps.log.gz"
HEALTHY = DATA / "explain" / "maxtext-healthy.log.gz"
TOKENS, LOSS = "training.tokens_per_sec_per_gpu", "training.final_loss"


def text_of(path):
    return gzip.decompress(path.read_bytes()).decode() if path.suffix == ".gz" else path.read_text()


def write(path, content):
    path.write_text(content if isinstance(content, str) else json.dumps(content))
    return path


def steps(count=20, tokens=1000, fall=0.1):
    return "".join(
        f"completed step: {step}, seconds: 2.000, TFLOP/s/device: 500.000, Tokens/s/device: {tokens:.3f}, "
        f"loss: {10 - fall * step:.3f}\n"
        for step in range(count)
    )


def statuses(result, sweep=0):
    return {check["name"]: check["status"] for check in result["sweeps"][sweep]["checks"]}


@pytest.mark.parametrize("log", [DEEPSEEK, DPO, HEALTHY], ids=lambda path: path.name)
def test_real_logs_give_what_the_formulas_give(log):
    rows = [
        dict(re.findall(r"([\w/]+): ([\d.]+)", line))
        for line in text_of(log).splitlines()
        if "completed step" in line
    ]
    seconds, tflops, tokens, losses = (
        [float(row[name]) for row in rows]
        for name in ("seconds", "TFLOP/s/device", "Tokens/s/device", "loss")
    )
    percentiles = statistics.quantiles(seconds, n=100, method="inclusive")
    stretches = [tokens[end - 6 : end] for end in range(len(tokens), 15 if log == DPO else 7, -6)]
    expected = {
        "training.tflops_per_sec_per_gpu": statistics.mean(tflops[-10:]),
        TOKENS: statistics.mean(tokens[-10:]),
        "training.tokens_per_sec_total": statistics.mean(tokens[-10:]) * 8,
        "training.step_time_seconds": statistics.mean(seconds[-10:]),
        "training.step_time_mean_ms": statistics.mean(seconds) * 1000,
        "training.step_time_p50_ms": percentiles[49] * 1000,
        "training.step_time_p95_ms": percentiles[94] * 1000,
        LOSS: losses[-1],
        "training.loss_decreased": 1,
        "training.eval_loss": 0.516 if log == DPO else None,
        "steady.tokens_per_sec_per_gpu": statistics.median(map(statistics.harmonic_mean, stretches)),
    }
    sweep = run("report", log, "--json", "--nodes", 2, "--gpus-per-node", 4).json["sweeps"][0]
    assert {name: sweep["metrics"][name] for name in expected} == pytest.approx(expected)

    points = [(int(row["step"]), float(row["loss"])) for row in rows]
    sampled = [point for point in points if point[0] % 10 == 0 or point in (points[0], points[-1])]
    (trend,) = (check for check in sweep["checks"] if check["name"] == "loss trend")
    assert trend["value"] == pytest.approx(statistics.linear_regression(*zip(*sampled, strict=True)).slope)
    assert any("distort the mean throughput" in warning for warning in sweep["warnings"]) == (log != DPO)


def test_a_metrics_file_agrees_with_its_log():
    from_file, from_log = run(
        "report", FILES / "maxtext/maxtext-healthy-metrics.jsonl", HEALTHY, "--json"
    ).json["sweeps"]
    for name in (TOKENS, LOSS, "training.step_time_p95_ms"):
        assert from_file["metrics"][name] == pytest.approx(from_log["metrics"][name], rel=1e-3)
    assert (from_log["name"], from_log["devices"]) == ("BS=1,PRECISION=BF16,SL=64", 4)


def test_logs_as_people_save_them(tmp_path):
    clean = DEEPSEEK.read_text()
    lines = clean.splitlines()
    following = lines[-1].replace("step: 9", "step: 10")
    other_rank = re.sub(r"seconds: [\d.]+", "seconds: 1.000", clean).splitlines()
    variants = {
        "windows": clean.replace("\n", "\r\n").encode("utf-8-sig"),
        "utf-16": clean.encode("utf-16"),
        "no-last-newline": clean.rstrip().encode(),
        "primus": "".join(
            f"[20260101 10:00:00][\x1b[36mrank-0/1\x1b[0m][INFO]     {line}\x1b[0m\n" for line in lines
        ).encode(),
        "twice": "".join(f"{line}\n{line}\n" for line in lines).encode(),
        "two-ranks": "".join(
            f"1: {other}\n0: {line}\n" for other, line in zip(other_rank, lines, strict=True)
        ).encode(),
        "after-an-earlier-run": (steps() + clean).encode(),
        "profiled": (clean + "completed profiler activation/deactivation step: 10, loss: 1.000\n").encode(),
        **{f"cut-{cut}": (clean + following[:-cut]).encode() for cut in (1, 4, 5, 12, 33, 60, 88, 100)},
    }
    for name, content in variants.items():
        (tmp_path / name).write_bytes(content)
    first, *others = run("report", DEEPSEEK, "-", *variants, "--json", cwd=tmp_path, input=clean).json[
        "sweeps"
    ]
    assert len(others) == len(variants) + 1
    assert [each["name"] for each in others if each["metrics"] != first["metrics"]] == []


def test_runs_that_broke_fail_whatever_the_thresholds_say(tmp_path):
    limits = write(tmp_path / "t.json", {"default": {LOSS: {"kind": "max", "value": 99}}})
    logs = {
        DATA / "explain/maxtext-nan.log.gz": "the loss is nan at step 2",
        write(tmp_path / "recovered.log", steps().replace("loss: 9.500", "loss: nan")): "nan at step 5",
        DATA / "explain/primus-gpu-job-on-cpu.log.gz": "ran on the CPU",
        write(tmp_path / "oom.log", steps() + "RESOURCE_EXHAUSTED: Out of memory\n"): "memory",
        write(
            tmp_path / "reset.log", "gpu \x1b[1mreset\x1b[0m, GPU RESET\n" + steps()
        ): "`GPU HW ERROR` matched",
        write(tmp_path / "rising.log", steps(fall=-0.1)): "does not fall",
    }
    result = run("report", *logs, "--thresholds", limits, "--json", expect=1).json
    for sweep, cause in zip(result["sweeps"], logs.values(), strict=True):
        assert cause in [check["detail"] for check in sweep["checks"] if check["status"] == "FAIL"][-1]


def test_every_kind_of_threshold(tmp_path):
    cases = [
        ({"kind": "min", "value": 1000}, "PASS"),
        ({"kind": "min_tok_s", "value": 1000.1}, "FAIL"),
        ({"kind": "max", "value": 999}, "FAIL"),
        ({"kind": "max_ms", "value": 1000}, "PASS"),
        ({"kind": "within", "value": 800, "tolerance_pct": 25}, "PASS"),
        ({"kind": "within", "value": 1200, "tolerance_pct": 10}, "FAIL"),
        ({"kind": "min_ratio", "value": 2, "reference": "training.tflops_per_sec_per_gpu"}, "PASS"),
        ({"kind": "min_ratio", "value": 2.1, "reference": "training.tflops_per_sec_per_gpu"}, "FAIL"),
        ({"kind": "min_ratio", "value": 0, "reference": "training.eval_loss"}, "FAIL"),
        ({"kind": "info", "value": 1e9}, "PASS"),
        ({"kind": "minimum", "value": 0}, "FAIL"),
    ]
    absent = {"training.eval_loss": {"kind": "max", "value": 0}}
    limits = write(
        tmp_path / "t.json", {f"case{n}": {TOKENS: spec, **absent} for n, (spec, _) in enumerate(cases)}
    )
    logs = [write(tmp_path / f"case{n}.log", steps()) for n in range(len(cases))]
    result = run("report", *logs, "--thresholds", limits, "--json", expect=1)
    assert [statuses(result.json, n)[TOKENS] for n in range(len(cases))] == [status for _, status in cases]
    assert (statuses(result.json)["training.eval_loss"], statuses(result.json)[LOSS]) == ("N/A", "RECORD")
    assert "the kind `minimum` never passes" in result.stderr


def test_a_log_finds_its_sweep_in_cvss_own_files(tmp_path):
    header = (
        "Config param per_device_batch_size: 5.0\nConfig param quantization: QuantizationType.NANOO_FP8\n"
    )
    log = write(tmp_path / "run.log", header + steps(tokens=1100))
    older = FILES / "cvs/layout-v1/mi300x_jaxmaxtext_llama-3.3-70b_single.json"
    result = run("report", log, "--config", older, "--json", expect=1).json
    assert "PRECISION=FP8" in result["sweeps"][0]["name"] and statuses(result)[TOKENS] == "FAIL"
    assert result["metrics"]["training.tokens_per_sec_total"] == 8800
    assert result["metrics"]["steady.peak_utilisation_pct"] == pytest.approx(100 * 500 / 2615)

    newer = FILES / "cvs/layout-v2/mi300x_jaxmaxtext_llama-3.3-70b_single_threshold.json"
    plain = write(tmp_path / "plain.log", steps())
    assert "--sweep NAME" in run("report", plain, "--thresholds", newer, expect=2).stderr
    chosen = run(
        "report", plain, "--thresholds", newer, "--sweep", "sl=8192, bs = 5, precision=bf16", "--json"
    )
    assert statuses(chosen.json)[TOKENS] == "PASS"


@pytest.mark.parametrize(("metric", "expected"), [("train_loss", (10, 22)), ("auto", (14, 30))])
def test_convergence_and_scaling_follow_the_config(tmp_path, metric, expected):
    write(tmp_path / "my_threshold.json", {"default": {LOSS: {"kind": "max", "value": 1}}})
    config = {
        "enforce_thresholds": False,
        "train_params": {"maxtext_config": {}},
        "convergence": {"target_metric": metric, "target_value": 9},
        "scaling_baseline": {"tokens_per_sec_total": 20_000, "num_nodes": 2},
    }
    evaluation = "Completed eval after train step 14, loss=8.900, perplexity=1.000\n"
    log = write(
        tmp_path / "run.log", steps().replace("completed step: 14,", f"{evaluation}completed step: 14,")
    )
    result = run("report", log, "--config", write(tmp_path / "c.json", config), "--nodes", 4, "--json").json
    metrics = result["metrics"]
    assert (metrics["training.steps_to_target"], metrics["training.time_to_target_seconds"]) == expected
    assert metrics["training.scaling_efficiency_pct"] == pytest.approx(80)
    assert statuses(result)[LOSS] == "RECORD"


def test_record_then_compare(tmp_path):
    version = "System Information: Jax Version: {}\n"
    write(tmp_path / "good.log", version.format("0.9.1") + steps())
    write(tmp_path / "slow.log", version.format("0.10.0") + steps(tokens=900))
    run("report", "good.log", "--record", "t.json", "--out", "then", cwd=tmp_path)
    assert json.loads((tmp_path / "t.json").read_text())["good.log"][TOKENS] == {"kind": "min", "value": 950}
    run("report", "then", "--thresholds", "t.json", "--json", cwd=tmp_path)
    assert (
        "would replace t.json"
        in run("report", "good.log", "--record", "t.json", cwd=tmp_path, expect=2).stderr
    )

    again = ("--thresholds", "t.json", "--against", "then", "--record", "bad.json")
    stdout = run("report", "slow.log", *again, cwd=tmp_path, expect=1).stdout
    assert re.search(rf"slower .* {TOKENS} +1,000 -> 900 +-10.0%", stdout)
    assert re.search(r"changed +jax +0.9.1 -> 0.10.0", stdout)
    assert not (tmp_path / "bad.json").exists()
    assert "0.9.1" in next(tmp_path.glob("report-*/report.html")).read_text()


class Page(html.parser.HTMLParser):
    def __init__(self, path):
        super().__init__()
        self.tags, self.links, self.text = set(), [], ""
        self.feed(path.read_text())

    def handle_starttag(self, tag, attrs):
        self.tags.add(tag)
        self.links += [value for name, value in attrs if name in ("src", "href")]

    def handle_data(self, data):
        self.text += data


def test_the_files_keep_text_as_text_and_no_secrets(tmp_path):
    markup, token = '</pre><script>alert("x")</script>', "hf_" + "a" * 30
    name = f"=1+1,{markup} $\\oops$"
    log = write(tmp_path / "run.log", f"Config param model_name: @SUM(1)\n{markup}\x00 {token}\n{steps()}")
    limits = write(tmp_path / "t.json", {name: {TOKENS: {"kind": "min", "value": 2000}}})
    out = tmp_path / "out"
    result = run("report", log, "--thresholds", limits, "--out", out, "--json", expect=1).json
    assert json.loads((out / "result.json").read_text()) == result

    page = Page(out / "report.html")
    assert "script" not in page.tags and name in page.text and f"{markup} ***" in page.text
    assert {link[:14] for link in page.links} == {"#sweep-1", "data:image/png"}
    assert (out / result["sweeps"][0]["plot"]).read_bytes().startswith(b"\x89PNG")

    junit = ElementTree.parse(out / "junit.xml").getroot()
    assert junit.get("failures") == "1" and junit.find(".//failure/..").attrib == {
        "classname": name,
        "name": TOKENS,
    }

    lines = (out / "perf.csv").read_text().splitlines()
    assert lines[0] == (FILES / "mad/perf_header_only.csv").read_text().strip()
    row = next(csv.DictReader(lines))
    assert (row["args"], row["model"][:2]) == (f"'{name}", "'@")
    assert (row["metric"], row["performance"], row["status"]) == ("tok_per_s_per_gpu", "1000.0000", "FAILURE")


@pytest.mark.parametrize(
    ("encoding", "separator", "end"),
    [
        ("utf-8", ",", "\n"),
        ("utf-8-sig", ";", "\r\n"),
        ("utf-16", "\t", "\r\n"),
        ("utf-16-be", ",", "\n"),
        ("utf-32", ",", "\n"),
    ],
)
def test_an_existing_perf_csv_keeps_its_shape(tmp_path, encoding, separator, end):
    header, old = csv.reader((FILES / "mad/perf_documented_example.csv").read_text().splitlines())
    before = f'{f"{separator} ".join(header)}{end}"' + f'"{separator}"'.join(old) + '"'
    path = tmp_path / "perf.csv"
    before = "\ufeff" * (encoding == "utf-16-be") + before
    path.write_bytes(before.encode(encoding))
    run("report", write(tmp_path / "run.log", steps()), "--perf-csv", path, "--json")
    after = path.read_bytes().decode(encoding)
    assert after.startswith(before + end) and after.count(end) == 4
    rows = list(csv.DictReader(io.StringIO(after), delimiter=separator, skipinitialspace=True))
    assert [row["performance"] for row in rows] == ["245.67", "1000.0000", "500.0000"]
    assert all(len(row) == len(header) and row["status"] == "SUCCESS" for row in rows)


@pytest.mark.parametrize(
    ("option", "content", "message"),
    [
        (None, "Starting\n", "has no training steps"),
        ("--thresholds", '{"a": {},}', "line 1, column 10"),
        ("--thresholds", {"a": {LOSS: {"kind": "max", "value": "<changeme>"}}}, "<changeme>"),
        ("--thresholds", {"a": {LOSS: {"kind": "within", "value": 1}}}, "needs tolerance_pct"),
        ("--thresholds", {"BS=1": {}, "bs = 1": {}}, "the same sweep twice"),
        ("--thresholds", {"a": {LOSS: {"kind": "info"}, "final_loss": {"kind": "info"}}}, "a metric twice"),
        ("--config", '{"training": ' + "[" * 600 + "]" * 600 + "}", "nested deeper than the limit"),
        ("--against", "[" * 100_000, "nested deeper than the limit"),
        ("--config", {"training": {"maxtext_config": {}, "env_vars": {"A": None}}}, "env_vars.A: null is"),
        ("--against", {"hello": 1}, "is not a result"),
        ("--perf-csv", "my,own,table\n", "is not a MAD perf.csv"),
    ],
    ids=lambda value: str(value)[:30],
)
def test_bad_input_names_the_file_and_the_cause(tmp_path, option, content, message):
    path = write(tmp_path / "given", content)
    stderr = run("report", *([DEEPSEEK, option] if option else []), path, cwd=tmp_path, expect=2).stderr
    assert message in stderr and str(path) in stderr
    assert list(tmp_path.iterdir()) == [path]


def test_a_full_disk_leaves_perf_csv_as_it_was(tmp_path):
    before = (FILES / "mad/perf_documented_example.csv").read_text().ljust(999) + "\n"
    path = write(tmp_path / "perf.csv", before)
    wrapper = ["bash", "-c", 'trap "" XFSZ; ulimit -f 1; exec "$@"', "bash"]
    stderr = run("report", DEEPSEEK, "--perf-csv", path, "--json", wrapper=wrapper, expect=1).stderr
    assert str(path) in stderr and path.read_text() == before


def test_secrets_in_a_log_stay_out_of_the_report(tmp_path):
    secret = [
        "WANDB_API_KEY=0123s3cret",
        "+ export AWS_SECRET_ACCESS_KEY='/s3cret+K7 MDENG'",
        "Config param wandb_api_key: 0123s3cret",
        '{"apiKey": "s3cret", "db_password":"s3cret"}',
        "srun --export=ALL,TOKEN_FILE=/a,MAD_SECRETS_HFTOKEN=s3cret login --password s3cret",
        "Authorization: Bearer 0123s3cret",
        "aws_secret_access_key = s3cret",
    ]
    innocent = [
        "Config param tokenizer_path: assets/tokenizer.llama2",
        "Config param hf_access_token: None",
        "eos_token='<|endoftext|>', pad_token_id=128004, add_bos_token=True",
        "HF_TOKEN_PATH=/home/me/.token HF_TOKEN= OTHER=kept",
        "Unexpected token: something; the token expired",
        "    token = read_token(path)",
    ]
    log = write(tmp_path / "run.log", "\n".join([*secret, *innocent, steps()]))
    run("report", log, "--out", tmp_path / "out")
    page = Page(tmp_path / "out/report.html").text
    assert "s3cret" not in page and "WANDB_API_KEY=***" in page
    assert [line for line in innocent if line not in page] == []


def test_a_long_log_streams(tmp_path):
    """300 MB through a pipe."""
    measure = (
        "import resource as r, subprocess as s, sys; s.run(sys.argv[1:]); print(r.getrusage(-1).ru_maxrss)"
    )
    command = [sys.executable, "-c", measure, *PROGRAM, "report", "-", "--out", tmp_path]
    with subprocess.Popen(command, stdin=subprocess.PIPE, stdout=subprocess.PIPE, env=environment()) as child:
        noise = b"waiting for data " * 350 + b"\n"
        for step in range(50_000):
            line = f"completed step: {step}, seconds: {step / 1000}, Tokens/s/device: {step}.0, loss: 1.000\n"
            child.stdin.write(noise + line.encode())
        peak_kib = int(child.communicate()[0].split()[-1])
    assert peak_kib * 1024 < 130e6
    metrics = json.loads((tmp_path / "result.json").read_text())["metrics"]
    assert metrics["training.step_time_p95_ms"] == pytest.approx(47_499, rel=1e-3)
    assert (tmp_path / "report.html").stat().st_size < 2e6


def test_steady_figures_follow_the_clock(tmp_path):
    """MaxText can give one step most of the next one's time. A single stall must not count either."""
    times = [60, *[0.01, 7.39] * 30]
    times[40] = 500
    log = "".join(
        f"completed step: {step}, seconds: {seconds}, Tokens/s/device: {3700 / seconds:.3f}, loss: 1.000\n"
        for step, seconds in enumerate(times)
    )
    metrics = run("report", write(tmp_path / "run.log", log), "--json").json["metrics"]
    assert metrics["steady.step_time_seconds"] == pytest.approx(3.7)
    assert metrics["steady.tokens_per_sec_per_gpu"] == pytest.approx(1000)


def test_cvss_error_patterns_fail_only_a_gated_run(tmp_path):
    log = write(tmp_path / "run.log", "ValueError: a harmless one\n" + steps())
    assert statuses(run("report", log, "--json").json)["error patterns"] == "RECORD"
    limits = write(tmp_path / "t.json", {"default": {}})
    assert (
        statuses(run("report", log, "--thresholds", limits, "--json", expect=1).json)["error patterns"]
        == "FAIL"
    )


def test_a_result_stands_until_other_thresholds_are_given(tmp_path):
    log, out = write(tmp_path / "run.log", steps()), tmp_path / "out"
    limits = write(tmp_path / "t.json", {"default": {TOKENS: {"kind": "min", "value": 2000}}})
    first = run("report", log, "--thresholds", limits, "--out", out, "--json", expect=1).json
    write(limits, {"default": {TOKENS: {"kind": "min", "value": 900}}})
    log.unlink()
    again = run("report", out, "--out", out, "--json", expect=1).json
    assert again["sweeps"] == first["sweeps"] and "data:image/png" in (out / "report.html").read_text()
    assert statuses(run("report", out, "--thresholds", limits, "--json").json)[TOKENS] == "PASS"


@pytest.mark.parametrize("name", ["result.json", "report.html", "junit.xml", "loss-1-run.log.png"])
def test_a_users_file_in_the_folder_is_never_replaced(tmp_path, name):
    mine = write(tmp_path / name, {"mine": 1})
    refused = run("report", write(tmp_path / "run.log", steps()), "--out", tmp_path, expect=2)
    assert str(mine) in refused.stderr and json.loads(mine.read_text()) == {"mine": 1}
    assert {path.name for path in tmp_path.iterdir()} == {name, "run.log"}
