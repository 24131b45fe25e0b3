import os
import shutil
import tarfile

import pytest

from cli import DATA, run

TOPOLOGY = "sys/class/kfd/kfd/topology/nodes"
NO_PROXIES = dict.fromkeys(("http_proxy", "https_proxy", "no_proxy"))
MI300X = "simd_count 1216\ngfx_target_version 90402\ndevice_id 29857"
MI355X = "simd_count 1024\ngfx_target_version 90500\ndevice_id 30115"
LIMITS = "Max locked memory         {:<20} {:<20} bytes"
# Root may open anything, until it gives that right up.
WITHOUT_PRIVILEGE = ("setpriv", "--bounding-set=-dac_override,-dac_read_search")


class Host:
    """A synthetic node with 8 GPUs and 2 RDMA links, in perfect order until a test spoils it."""

    def __init__(self, root):
        self.root = root
        self.fit(MI300X)
        self.write("dev/kfd", "dev/infiniband/uverbs0")
        self.write("sys/module/amdgpu/version", text="6.12.12")
        self.write("proc/cmdline", text="ro iommu=pt")
        self.write("proc/sys/kernel/numa_balancing", text="0")
        self.write("proc/meminfo", text="MemTotal: 2000000000 kB")
        self.write("proc/self/limits", text=LIMITS.format("unlimited", "unlimited"))
        self.write("sys/class/net/eth0/operstate", "sys/class/net/lo/operstate", text="up")
        for device in ("mlx5_0", "mlx5_1"):
            self.link(device)

    def fit(self, kind):
        for index in range(8):
            properties = f"{kind}\ndrm_render_minor {128 + index}\nunique_id {index + 1}"
            self.write(f"{TOPOLOGY}/{index + 2}/properties", text=properties)
            self.write(f"dev/dri/renderD{128 + index}")
            self.write(f"sys/bus/pci/devices/0000:0{index}:00.0/vendor", text="0x1002")
            self.write(f"sys/bus/pci/devices/0000:0{index}:00.0/device", text="0x74a1")

    def link(self, device, state="4: ACTIVE", rate="400 Gb/sec (4X NDR)"):
        files = {"state": state, "rate": rate, "link_layer": "Ethernet", "gids/3": "0000:0000"}
        for name, text in (files | {"gids/1": "fe80:0001", "gid_attrs/types/1": "RoCE v2"}).items():
            self.write(f"sys/class/infiniband/{device}/ports/1/{name}", text=text)

    def write(self, *names, text=""):
        for name in names:
            (self.root / name).parent.mkdir(parents=True, exist_ok=True)
            (self.root / name).write_text(text + "\n")

    def remove(self, *names):
        for name in names:
            (shutil.rmtree if (self.root / name).is_dir() else os.remove)(self.root / name)

    def doctor(self, *options, env=None, expect=None, **more):
        return run(
            "doctor", "--sysroot", self.root, *options, env=NO_PROXIES | (env or {}), expect=expect, **more
        )

    def findings(self, env=None, **more):
        result = self.doctor("--json", env=env, **more)
        findings = result.json["findings"]
        assert result.returncode == (3 if any(each["severity"] == "error" for each in findings) else 0)
        return findings


@pytest.fixture
def host(tmp_path):
    return Host(tmp_path / "host")


def brief(findings):
    return [(finding["check"], finding["severity"]) for finding in findings]


def test_a_fit_host_raises_nothing_and_is_left_as_it_was(host):
    before = {path: path.stat().st_mtime_ns for path in host.root.rglob("*")}
    env = {"NCCL_IB_HCA": "^mlx5_1", "NCCL_SOCKET_IFNAME": "eth", "NCCL_IB_GID_INDEX": "1"}
    found = host.doctor("--json", env=env, expect=0).json
    assert found["findings"] == found["administrator"] == []
    assert [(gpu["arch"], gpu["model"], gpu["visible"]) for gpu in found["gpus"]] == [
        ("gfx942", "MI300X", True)
    ] * 8
    assert found["facts"].items() >= {"driver": "6.12.12", "rdma_devices": "mlx5_0, mlx5_1"}.items()
    assert before == {path: path.stat().st_mtime_ns for path in host.root.rglob("*")}


@pytest.mark.parametrize(
    ("name", "count", "summary", "expected"),
    [
        ("kfd-mi300x-cpx", 63, "8 × MI300X (gfx942), as 63 partitions", [("partitions", "warning")] * 2),
        ("kfd-mi308x-partitioned", 32, "8 × MI308X (gfx942), as 32 partitions", [("partitions", "warning")]),
        ("kfd-mi210", 8, "8 × MI210 (gfx90a)", [("gpus", "error")]),
    ],
)
def test_real_captures(tmp_path, name, count, summary, expected):
    shutil.unpack_archive(DATA / "doctor/kfd.tar.gz", tmp_path)
    found = run("doctor", "--sysroot", tmp_path / name, "--json", env=NO_PROXIES, expect=None).json
    assert (len(found["gpus"]), found["facts"]["gpus"]) == (count, summary)
    assert [pair for pair in brief(found["findings"]) if pair[1] != "note"] == expected


def test_partitions_with_ids_of_their_own_are_grouped_by_pci_address(host):
    for index in range(64):
        place = f"domain 0\nlocation_id {(index // 8 + 1) << 8 | index % 8}\nunique_id {index + 1}"
        host.write(f"{TOPOLOGY}/{index + 2}/properties", text=f"{MI300X.replace('1216', '152')}\n{place}")
    host.write("sys/bus/pci/devices/0000:01:00.0/current_memory_partition", text="NPS4")
    shown = host.doctor().stdout
    assert "8 × MI300X (gfx942), as 64 partitions" in shown
    assert shown.index("--memory-partition NPS1") < shown.index("reset -r") < shown.index("partition SPX")


@pytest.mark.parametrize(
    ("plugin", "env", "expected", "words"),
    [
        ("ncclNetPlugin_v10", {}, "note", "put jobs of several nodes on Slingshot"),
        ("ncclNetPlugin_v10", {"NCCL_NET_PLUGIN": "none"}, "warning", "unset NCCL_NET_PLUGIN"),
        ("ncclNetPlugin_v4", {}, "warning", "has version 4 of the plugin interface"),
        (None, {}, "warning", "rocm-jax-install rccl_ofi"),
    ],
)
def test_on_slingshot_the_libfabric_plugin_is_wanted(host, plugin, env, expected, words):
    host.remove("sys/class/infiniband")
    host.write("sys/class/cxi/cxi0/uevent", "sys/class/net/hsn0/operstate", text="up")
    if plugin:
        host.write("usr/local/lib/librccl-net.so", text=f"{plugin} libfabric.so.1 libamdhip64.so.7")
    (finding,) = host.findings(env)
    assert (finding["check"], finding["severity"]) == ("slingshot", expected) and words in str(finding)


@pytest.mark.parametrize(
    ("env", "expected", "words"),
    [
        ({"ROCR_VISIBLE_DEVICES": "4,5", "HIP_VISIBLE_DEVICES": "4,5"}, "visibility error", "DEVICES=0,1"),
        ({"ROCR_VISIBLE_DEVICES": "4,5", "CUDA_VISIBLE_DEVICES": "0,1,2"}, "visibility warning", "2 of 8"),
        ({"HIP_VISIBLE_DEVICES": "0,1", "CUDA_VISIBLE_DEVICES": "2"}, "visibility warning", "disagree"),
        ({"SLURM_JOB_ID": "7", "SLURM_JOB_NUM_NODES": "2"}, "visibility warning", "=0,1,2,3,4,5,6,7"),
        ({"HIP_VISIBLE_DEVICES": ""}, "visibility error", "HIP_VISIBLE_DEVICES hides every GPU"),
        ({"ROCR_VISIBLE_DEVICES": "0,0,1"}, "visibility warning", "1 of 8"),
        ({"HSA_OVERRIDE_GFX_VERSION": "9.0.0"}, "gpus warning", "unset HSA_OVERRIDE"),
        ({"NCCL_IB_HCA": "bnxt_re0,bnxt_re1"}, "rdma error", "export NCCL_IB_HCA=mlx5_0,mlx5_1"),
        ({"NCCL_IB_HCA": "=mlx5"}, "rdma error", "fall back to TCP"),
        ({"NCCL_IB_HCA": "mlx5_0:1,mlx5_1:2"}, "rdma warning", "mlx5_1:2, which this node lacks"),
        ({"NCCL_IB_GID_INDEX": "3"}, "rdma error", "export NCCL_IB_GID_INDEX=1"),
        ({"NCCL_IB_DISABLE": "1"}, "rdma warning", "turned off"),
        ({"NCCL_SOCKET_IFNAME": "ens51"}, "interface error", "eth0, lo"),
        ({"NCCL_SOCKET_IFNAME": "^eth"}, "interface warning", "cannot reach"),
        ({"https_proxy": "http://proxy:3128", "MASTER_ADDR": "node1"}, "proxy warning", "node1"),
        ({"LD_LIBRARY_PATH": "/opt/rocm-6.4.0/lib"}, "other-rocm warning", "/opt/rocm-6.4.0/lib"),
        ({"LLVM_PATH": "/site/llvm"}, "other-rocm warning", "LLVM_PATH=/site/llvm"),
        ({"GPU_MAX_HW_QUEUES": "4"}, "flags note", "GPU_MAX_HW_QUEUES=4 (the release: 2)"),
    ],
)
def test_variables_are_held_against_the_hardware(host, env, expected, words):
    (finding,) = host.findings(env)
    assert f"{finding['check']} {finding['severity']}" == expected
    assert words in str(finding)


@pytest.mark.parametrize(
    ("files", "expected", "words"),
    [
        ({"proc/sys/kernel/numa_balancing": "1"}, "kernel warning", "NUMA"),
        ({"proc/cmdline": "ro quiet"}, "kernel warning", "iommu=pt"),
        ({"proc/self/limits": LIMITS.format(65536, "unlimited")}, "memlock warning", "ulimit -l unlimited"),
        (
            {"proc/self/cgroup": "0::/job/step", "sys/fs/cgroup/job/memory.max": "8000000000"},
            "limits warning",
            "8.0 GB",
        ),
        (
            {"proc/self/cgroup": "0::/job", "sys/fs/cgroup/job/cpu.max": "200000 100000"},
            "limits warning",
            "allow 2",
        ),
        (
            {"proc/self/cgroup": "3:pids:/job", "sys/fs/cgroup/pids/job/pids.max": "512"},
            "limits warning",
            "512",
        ),
        ({"proc/mounts": "shm /dev/shm tmpfs rw,size=65536k 0 0"}, "limits warning", "--shm-size"),
        ({"sys/class/infiniband/mlx5_1/ports/1/state": "1: DOWN"}, "rdma note", "mlx5_1:1 is DOWN"),
        ({"sys/class/infiniband/mlx5_0/ports/1/rate": "25 Gb/sec"}, "rdma warning", "NCCL_IB_HCA==mlx5_1:1"),
        ({"usr/local/lib/librccl-net.so": ""}, "net-plugin warning", "NCCL_NET_PLUGIN=none"),
        ({"opt/rocm-6.4.0/lib/libamdhip64.so": ""}, "other-rocm note", "rocm-6.4.0"),
    ],
)
def test_host_settings(host, files, expected, words):
    for name, text in files.items():
        host.write(name, text=text)
    (finding,) = host.findings()
    assert f"{finding['check']} {finding['severity']}" == expected
    assert words in str(finding)


def test_the_ways_of_having_no_gpu_are_told_apart(host):
    host.remove(f"{TOPOLOGY}/9")
    assert "7 of the 8" in host.findings()[0]["message"]
    host.write(*(f"{TOPOLOGY}/{number}/properties" for number in range(2, 10)))
    assert "may not see them" in host.findings()[0]["message"]
    host.remove("sys/class/kfd")
    assert "started no GPU" in host.findings()[0]["message"]
    host.remove("sys/module/amdgpu")
    assert "sudo modprobe amdgpu" in host.doctor(expect=3).stdout
    host.remove("sys/bus")
    assert "no AMD GPU" in host.doctor(expect=3).stdout
    host.doctor("--arch", "mi300x", expect=0)
    host.doctor("--cpu", expect=0)


def test_absent_render_nodes_shrink_the_effective_set(host):
    host.remove(*(f"dev/dri/renderD{minor}" for minor in range(130, 136)))
    assert brief(host.findings()) == [("device-access", "note")]
    assert brief(host.findings({"HIP_VISIBLE_DEVICES": "2"}))[0] == ("visibility", "error")
    host.remove("dev/kfd")
    assert host.findings()[0]["evidence"] == ["open: No such file or directory (ENOENT)"]


@pytest.mark.skipif(os.getuid() != 0 or not shutil.which("setpriv"), reason="needs root, to give a file away")
@pytest.mark.parametrize(("group", "advice"), [("video", "usermod -aG video root"), ("root", "udevadm")])
def test_a_refused_device_names_the_group_that_owns_it(host, group, advice):
    shutil.chown(host.root / "dev/kfd", "nobody", group)
    (host.root / "dev/kfd").chmod(0o660 if group == "video" else 0o600)
    shown = host.doctor(wrapper=WITHOUT_PRIVILEGE, expect=3).stdout
    assert "(EACCES)" in shown
    assert advice in shown.partition("For your administrator")[2]


def test_gfx950_needs_warp_speed_off(host):
    host.fit(MI355X)
    assert host.findings() == []
    assert host.findings({"RCCL_WARP_SPEED_AUTO": "1"})[0]["fix"] == "export RCCL_WARP_SPEED_AUTO=0"


def test_flags_say_who_set_them(host):
    env = {
        "XLA_FLAGS": "--xla_gpu_autotune_level=4 --xla_gpu_enable_cublaslt=True --xla_gpu_autotune_level=3"
    }
    found = host.doctor("--json", env=env).json
    assert [(each["value"], each["set_by"]) for each in found["settings"]] == [
        ("3", "your shell"),
        ("True", "the release"),
    ]
    assert "twice" in found["findings"][0]["message"]
    assert "replaces the release's" in found["findings"][1]["message"]
    assert "on the CPU" in host.doctor(env={"JAX_PLATFORMS": "cpu"}).stdout


def test_the_report_holds_no_secret_and_replays(host, tmp_path):
    host.write("proc/cmdline", text="ro rootpw=hunter1")
    host.write("proc/mounts", text="//files/share /mnt cifs rw,password=hunter2 0 0")
    secrets = {
        "HF_TOKEN": "hunter3-long",
        "NCCL_AUTH_TOKEN": "hunter4",
        "https_proxy": "me:hunter5@proxy:3128",
    }
    secrets |= {"XLA_FLAGS": "--xla_dump_to=https://me:hunter6@store/hunter3-long"}
    host.doctor("--report", tmp_path / "report.tar.gz", env=secrets, expect=0)
    with tarfile.open(tmp_path / "report.tar.gz") as archive:
        contents = b"".join(archive.extractfile(member).read() for member in archive)
    assert b"https_proxy=***@proxy:3128" in contents
    assert b"hunter" not in contents
    shutil.unpack_archive(tmp_path / "report.tar.gz", tmp_path)
    replayed = run("doctor", "--sysroot", tmp_path / "rocm-jax-report/host", "--json", env=NO_PROXIES).json
    assert replayed["facts"] == host.doctor("--json").json["facts"]
    assert ("kernel", "warning") in brief(replayed["findings"])


def test_a_folder_that_is_no_capture_is_refused(tmp_path):
    assert "no sys, proc or dev" in run("doctor", "--sysroot", tmp_path, expect=2).stderr
