import os
import subprocess

import pytest

from cli import run

SSHD = "/usr/sbin/sshd"
# As root, sshd wants /run/sshd, so it gets a /run of its own.
SHELL, SETUP = (
    ("unshare -m sh", "mount -t tmpfs none /run; mkdir /run/sshd;") if os.getuid() == 0 else ("sh", "")
)


def test_nodes_are_compared(tmp_path):
    """Each node is an sshd on a pipe, with a limit of its own."""
    if not os.path.exists(SSHD) or subprocess.run([*SHELL.split(), "-c", "true"]).returncode:
        pytest.skip("needs sshd, and as root a mount namespace")
    key = tmp_path / "key"
    subprocess.run(["ssh-keygen", "-q", "-t", "ed25519", "-N", "", "-f", key], check=True)
    server = f"{SSHD} -i -f /dev/null -h {key} -o AuthorizedKeysFile={key}.pub -o StrictModes=no"
    limits = {"node1": 64, "node2": 64, "node3": 32}
    config = [
        f"Host {name}\nProxyCommand {SHELL} -c '{SETUP} ulimit -l {kb}; exec {server}'"
        for name, kb in limits.items()
    ]
    config += ["Host *", f"IdentityFile {key}", "StrictHostKeyChecking no", "UserKnownHostsFile /dev/null"]
    (tmp_path / "config").write_text("\n".join(config) + "\n")
    found = run("doctor", "--cpu", "--hosts", "node[1-3]", "--ssh-config", tmp_path / "config", "--json").json
    assert found["differences"] == {"memlock": {"65.5 kB": ["node1", "node2"], "32.8 kB": ["node3"]}}
    assert found["nodes"]["node3"]["facts"]["release"] == "cpu"


def test_options_for_one_host_are_refused_with_many(tmp_path):
    assert "for one host" in run("doctor", "--nodes", "2", "--sysroot", tmp_path, expect=2).stderr
