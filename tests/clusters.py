"""A small real cluster in namespaces of its own, and machines with made-up GPUs."""

import contextlib
import os
import shutil
import stat
import subprocess
from pathlib import Path

import pytest

import cli
from sites import Running, wait_for

SCRIPTS = cli.ROOT / "tests/standins/cluster"
_SEARCH = os.environ["PATH"] + ":/usr/sbin:/sbin"
_PROGRAMS = ("ip", "munged", "nsenter", "slurmctld", "slurmd", "srun", "ssh", "sshd", "unshare")

SLURM_CONF = """\
ClusterName=lab
SlurmctldHost=login
SlurmUser=root
StateSaveLocation={lab}/state
SlurmdSpoolDir={lab}/spool-%n
SlurmctldPidFile={lab}/slurmctld.pid
SlurmdPidFile={lab}/%n.pid
SlurmctldLogFile={lab}/slurmctld.log
SlurmdLogFile={lab}/%n.log
ProctrackType=proctrack/pgid
TaskPlugin=task/none
MpiDefault=none
SelectType=select/cons_tres
SlurmdParameters=config_overrides
SchedulerParameters=batch_sched_delay=0,sched_interval=1
TaskProlog={scripts}/task_prolog.sh
GresTypes=gpu
NodeName=node[1-2] CPUs=8 RealMemory=8000 {gres}
NodeName=node4 CPUs=8 RealMemory=8000
PartitionName=main Nodes=node[1-2] Default=YES
PartitionName=all Nodes=ALL
"""
GRES_CONF = "NodeName=node[1-2] Name=gpu {kind} File={lab}/gpu[0-7] Flags=amd_gpu_env,nvidia_gpu_env\n"
SSHD_CONFIG = """\
HostKey {lab}/host_key
AuthorizedKeysFile {lab}/user_key.pub
PasswordAuthentication no
StrictModes no
PidFile none
SetEnv HOME={lab}/home
"""
SSH_CONFIG = """\
IdentityFile {lab}/user_key
IdentitiesOnly yes
UserKnownHostsFile {lab}/known_hosts
GlobalKnownHostsFile /dev/null
"""


def _can_unshare(*options):
    return shutil.which("unshare") and not subprocess.run(["unshare", *options, "true"]).returncode


class Lab(contextlib.ExitStack):
    """Commands run on its login node. node3 sees neither the installer nor anything under `private`.

    With `gpus`, node1 and node2 have eight MI300X each. `gres` is Slurm's name for them, if it knows them.
    `conf` has further lines for slurm.conf. On a `machine` of real_rocm, Slurm is current, without SSH.
    """

    def __init__(self, folder, *, gpus=False, gres=None, conf="", machine=None, slingshot=False):
        super().__init__()
        self._machine = machine
        self.program = [str(machine.installer / "bin/python"), *cli.PROGRAM[1:]] if machine else cli.PROGRAM
        if absent := [name for name in _PROGRAMS if not shutil.which(name, path=_SEARCH)]:
            pytest.skip(f"needs {', '.join(absent)}; see .ci/packages/cluster.txt")
        if os.geteuid() or not _can_unshare("--net", "--mount", "--pid", "--fork"):
            pytest.skip("sshd and slurmd need root, and namespaces of their own")
        self.folder, self.private = folder, folder / "private"
        for name in ("private", "home"):
            (folder / name).mkdir()
        for name, text in {"slurm.conf": SLURM_CONF, "sshd_config": SSHD_CONFIG, "ssh": SSH_CONFIG}.items():
            known = f"Gres={gres}:8" if gres else ""
            (folder / name).write_text(text.format(lab=folder, scripts=SCRIPTS, gres=known))
        with (folder / "slurm.conf").open("a") as file:
            file.write(conf)
        if gpus:
            (folder / "machine").symlink_to(with_gpus(folder, slingshot=slingshot)[-1])
        if gres:
            kind = f"Type={gres.partition(':')[2]}" if ":" in gres else ""
            (folder / "gres.conf").write_text(GRES_CONF.format(lab=folder, kind=kind))
            for index in range(8):
                os.mknod(folder / f"gpu{index}", stat.S_IFCHR, os.makedev(226, 128 + index))
        for name in ("host_key", "user_key"):
            subprocess.run(["ssh-keygen", "-q", "-t", "ed25519", "-N", "", "-f", folder / name], check=True)
        (folder / "known_hosts").write_text(
            "node1,node2,node3,node4 " + (folder / "host_key.pub").read_text()
        )
        self.env = {"SLURM_CONF": folder / "slurm.conf", "HOME": folder / "home"}
        self.engines = {"slurm": ["--nodes", "2"], "ssh": self.hosts("node[1-2]")}

    def __enter__(self):
        spaces = ["--net", "--mount", "--uts", "--pid", "--mount-proc", "--kill-child"]
        hidden = [self.private, cli.ROOT / "installer", Path(pytest.__file__).parent.parent]
        holder = subprocess.Popen(
            [
                *(self._machine.wrapper if self._machine else ()),
                "unshare",
                *spaces,
                SCRIPTS / "lab.sh",
                self.folder,
                *hidden,
            ],
            stdin=subprocess.PIPE,
            env={"PATH": "/usr/bin:/bin:/usr/sbin:/sbin"},
        )
        self.callback(holder.wait)
        self.callback(holder.kill)
        wait_for(lambda: (self.folder / "ready").exists() or holder.poll() is not None, "the cluster")
        assert holder.poll() is None, "the cluster did not start"
        first = Path(f"/proc/{holder.pid}/task/{holder.pid}/children").read_text().strip()
        self.wrapper = [
            "nsenter",
            "--target",
            first,
            "--net",
            "--mount",
            "--uts",
            "--pid",
            f"--wdns={self.folder}",
        ]
        return self

    def hosts(self, names):
        return ["--ssh-config", self.folder / "ssh", "--hosts", names]

    def run(self, *arguments, env=None, before=(), **options):
        env, wrapper = self.env | (env or {}), [*self.wrapper, *before]
        return cli.run(*arguments, env=env, wrapper=wrapper, program=self.program, **options)

    def start(self, *arguments, env=None):
        command = list(map(str, [*self.wrapper, *self.program, *arguments]))
        return Running(command, cli.environment(self.env | (env or {})), self.folder / "started.log")

    def shell(self, script):
        command = [*self.wrapper, "sh", "-ec", script]
        env = cli.environment(self.env | {"PATH": _SEARCH})
        return subprocess.run(command, env=env, check=True, stdout=subprocess.PIPE, text=True).stdout

    def take_grants(self):
        """(job, node, GPUs, CPUs) for each task that Slurm has started since the last call."""
        path = self.folder / "grants"
        rows = [line.split(" ") for line in path.read_text().splitlines()]
        path.unlink()
        return sorted(
            (job, node, len(gpus.split(",")) * bool(gpus), int(cpus)) for job, node, gpus, cpus in rows
        )

    def trainers(self):
        """The id of each rank's training process, in the lab, by its rank."""
        script = (
            "for p in /proc/[0-9]*; do if grep -qz '/start[.]py$' $p/cmdline; then "
            "echo $(tr '\\0' '\\n' <$p/environ | sed -n 's/^NODE_RANK=//p') ${p#/proc/}; fi; done 2>&-"
        )
        return dict(map(int, line.split()) for line in self.shell(script).splitlines())

    def leftovers(self):
        """Processes of the launcher, its agents and the tests' commands, on any node."""
        listing = self.shell("for p in /proc/[0-9]*; do tr '\\0' ' ' <$p/cmdline || true; echo; done 2>&-")
        return [line for line in listing.split("\n") if "rocm_jax_install" in line or "sleep 600" in line]


def launcher_of(running):
    """The installer's process: nsenter forks to enter a PID namespace."""
    return int(Path(f"/proc/{running.pid}/task/{running.pid}/children").read_text())


def without_network():
    """A wrapper for commands, which then reach nothing but a loopback interface of their own."""
    if not shutil.which("ip", path=_SEARCH) or not _can_unshare("--map-root-user", "--net"):
        pytest.skip("needs a network namespace")
    script = f'{shutil.which("ip", path=_SEARCH)} link set lo up && exec "$@"'
    return ["unshare", "--map-root-user", "--net", "sh", "-c", script, "sh"]


def with_gpus(folder, model="MI300X", count=8, rdma=(), slingshot=False):
    """A wrapper for commands. `rdma` holds (device, state, Gb/s)."""
    if not _can_unshare("--map-root-user", "--mount"):
        pytest.skip("needs a mount namespace")
    target, device, simds = {
        "MI250X": (90010, 0x740C, 440),
        "MI300A": (90402, 0x74A0, 912),
        "MI300X": (90402, 0x74A1, 1216),
        "MI325X": (90402, 0x74A5, 1216),
        "MI355X": (90500, 0x75A3, 1024),
    }[model]
    folder = folder / f"{model}-{count}"
    texts = {
        f"kfd/kfd/topology/nodes/{index}/properties": (
            f"simd_count {simds}\ngfx_target_version {target}\ndevice_id {device}\n"
        )
        for index in range(count)
    }
    for name, state, rate in rdma:
        port = f"infiniband/{name}/ports/1"
        texts |= {f"{port}/state": f"4: {state}\n", f"{port}/rate": f"{rate} Gb/sec (4X NDR)\n"}
    for index in range(4 * slingshot):
        texts |= {f"cxi/cxi{index}/uevent": "", f"net/hsn{index}/operstate": "up\n"}
    for name, text in texts.items():
        (folder / "class" / name).parent.mkdir(parents=True, exist_ok=True)
        (folder / "class" / name).write_text(text)
    return ["unshare", "--map-root-user", "--mount", SCRIPTS / "with_gpus.sh", folder]
