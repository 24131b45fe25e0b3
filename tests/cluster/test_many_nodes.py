"""What `verify` and `doctor` say about 256 nodes, from simulated reports."""

from rocm_jax_install.cluster.comparison import Comparison
from rocm_jax_install.cluster.verdict import NodeReport, judge, shortened
from rocm_jax_install.host.gpus import Gpu
from rocm_jax_install.install.verification import conclude
from rocm_jax_install.manifests.record import Check

NAMES = [f"gpu{number:03}" for number in range(1, 257)]
ACROSS = Check(name="all-reduce across nodes", status="passed", detail="fine", metrics={"bus_gbps": 300})


def node(count=8, tflops=600, slow=None, wrong=None, bus=280, units=304):
    checks = [
        Check(
            name=name,
            device=device,
            status="failed" if device == wrong else "passed",
            detail="error 0.5, above the tolerance",
            metrics={"tflops": tflops / 2 if device == slow else tflops + device},
        )
        for name in ("gemm bf16", "attention")
        for device in range(count)
    ]
    checks.append(Check(name="all-reduce", status="passed", metrics={"bus_gbps": bus}))
    obstacle = None if count else "/dev/kfd cannot be opened"
    return NodeReport([Gpu("gfx942", "MI300X", units)] * count, conclude(checks, "rocm", obstacle))


def test_healthy_cluster_takes_a_few_lines():
    verdict = judge(dict.fromkeys(NAMES, node()), dict.fromkeys(NAMES, ACROSS), {})
    assert (verdict.errors, verdict.warnings, verdict.as_data()["devices"]) == ([], [], 2048)
    assert "passed  8 × MI300X  gpu[001-256] (256 nodes)" in verdict.as_text()
    assert len(verdict.as_text().splitlines()) < 12


def test_each_fault_is_named_once_with_its_nodes():
    reports = dict.fromkeys(NAMES[:250], node())
    reports |= {
        "gpu017": node(slow=3),
        "gpu040": node(count=7),
        "gpu041": node(count=0),
        "gpu200": node(bus=90),
    }
    reports |= dict.fromkeys(NAMES[100:120], node(wrong=5))
    missing = {name: f"ssh: connect to host {name} port 22: No route to host" for name in NAMES[250:]}
    verdict = judge(reports, {}, missing)
    assert verdict.errors == [
        "gpu[251-256]: ssh: connect to host HOST port 22: No route to host",
        "gpu[101-120], device 5: gemm bf16: error 0.5, above the tolerance",
        "gpu[101-120], device 5: attention: error 0.5, above the tolerance",
        "gpu040: devices: it has 7 × MI300X, where others have 8 × MI300X",
        "gpu041: no kernel ran: /dev/kfd cannot be opened",
        "gpu017, device 3: gemm bf16: slow: 300 TFLOP/s, where its peers reach 603",
        "gpu200: all-reduce: slow: 90 GB/s, where its peers reach 280",
    ]
    assert len(verdict.as_text().splitlines()) < 15


def test_cluster_that_is_slow_throughout_is_held_to_its_models_figure():
    (warning,) = judge(dict.fromkeys(NAMES, node(tflops=150)), {}, {}).warnings
    assert warning.startswith("gpu[001-256], device 0,1,2,3,4,5,6,7: gemm bf16:")
    assert "a tuned MI300X reaches 668" in warning
    assert not judge(dict.fromkeys(NAMES, node(tflops=70, units=38)), {}, {}).warnings


def test_failed_all_reduce_fails_and_scattered_faults_are_cut_short():
    broken = ACROSS.model_copy(update={"status": "failed", "detail": "the sum is wrong"})
    verdict = judge(dict.fromkeys(NAMES, node()), {"gpu001": ACROSS, "gpu009": broken}, {})
    assert (verdict.errors, verdict.all_reduce) == (
        ["gpu009: all-reduce across nodes: the sum is wrong"],
        None,
    )
    scattered = {name: node(wrong=index % 8) for index, name in enumerate(NAMES)}
    lines = shortened(judge(scattered, {}, {}).errors)
    assert (len(lines), lines[-1]) == (13, "and 4 more, which --json lists")
    assert max(map(len, lines)) < 200


def test_doctor_shows_only_where_nodes_differ():
    def report(name):
        facts = {"kernel": "6.8", "driver": "6.10.5" if name in NAMES[16:20] else "6.12.12", "uptime": name}
        finding = {
            "check": "memlock",
            "severity": "error",
            "message": f"{name} locks 8 MB",
            "fix": "Raise it.",
        }
        return {"host": name, "facts": facts, "findings": [finding] * (name in NAMES[200:])}

    text = Comparison({name: report(name) for name in NAMES}, {"gpu257": "No route to host"}, 3).as_text()
    assert (
        "differs: driver\n  6.12.12  gpu[001-016,021-256] (252 nodes)\n  6.10.5   gpu[017-020] (4 nodes)"
        in text
    )
    assert text.count("locks 8 MB") == 1
    assert "Not fit to train: gpu[201-257]." in text
    assert len(text.splitlines()) < 25
