"""Which nodes to use: from a count, a list with ranges, a hostfile or a CVS cluster file."""

import getpass
import itertools
import json
import os
import re
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, field, replace
from pathlib import Path

from rocm_jax_install.base.errors import BadInput
from rocm_jax_install.base.text import read_text

MOST_NODES = 10_000
_LONGEST_LIST = 100
VARIABLE_NAME = re.compile(r"[A-Za-z_][A-Za-z0-9_]*")
_HOST = re.compile(r"(\w[\w.@-]*@)?[\w:][\w.:%-]*", re.ASCII)
_FORMS = "Give names (node1,node2), ranges (node[01-16,20]), a hostfile or a CVS cluster file."


@dataclass(frozen=True)
class Host:
    name: str
    # Where the other nodes reach it, if not where we do.
    address: str | None = None


@dataclass(frozen=True)
class Nodes:
    """The default is this machine alone."""

    # A key of `launchers.LAUNCHERS`.
    engine: str = "local"
    count: int = 1
    hosts: Sequence[Host] = ()
    gpus_per_node: int | None = None
    # Further arguments of srun or ssh.
    options: Sequence[str] = ()
    # From --env.
    variables: Mapping[str, str] = field(default_factory=dict)
    # From a cluster file. $NAME in a value stands for the node's own variable.
    file_variables: Mapping[str, str] = field(default_factory=dict)
    # Whether to ask a scheduler for GPUs.
    needs_gpus: bool = True

    @property
    def is_local(self) -> bool:
        return self.engine == "local"

    def first(self, count: int) -> "Nodes":
        return replace(self, count=count, hosts=self.hosts[:count])


def choose(
    count: int | None = None,
    hosts: str | None = None,
    *,
    gpus_per_node: int | None = None,
    slurm_options: Sequence[str] = (),
    ssh_config: Path | None = None,
    variables: Mapping[str, str] | None = None,
) -> Nodes:
    """`hosts` means SSH, to the first `count` of them. `count` alone means Slurm."""
    if slurm_options and (hosts is not None or count is None):
        raise BadInput("--slurm goes with --nodes N, and not with --hosts")
    if ssh_config and hosts is None:
        raise BadInput("--ssh-config goes with --hosts")
    if hosts is None:
        nodes = Nodes("slurm", count, options=slurm_options) if count else Nodes()
    else:
        nodes = _named(hosts)
        if count and count > nodes.count:
            raise BadInput(f"--nodes asks for {count} nodes, and --hosts names only {nodes.count}")
        config = ["-F", str(ssh_config)] if ssh_config else []
        nodes = replace(nodes.first(count or nodes.count), options=[*config, *nodes.options])
    return replace(nodes, gpus_per_node=gpus_per_node, variables=variables or {})


def _named(text: str) -> Nodes:
    path = Path(os.path.expanduser(text))
    if os.path.exists(path) and not path.is_dir():
        content = read_text(path)
        return _cluster_file(path, content) if content.lstrip().startswith("{") else _hostfile(path, content)
    if "/" in text or text.endswith((".json", ".txt")):
        raise BadInput(f"--hosts: there is no file {path}", hint=_FORMS)
    names = expand(text, "--hosts")
    seen: set[str] = set()
    for name in names:
        if name.lower() in seen:
            raise BadInput(f"--hosts names {name} twice")
        seen.add(name.lower())
    return _over_ssh(map(Host, names), "--hosts")


def _over_ssh(hosts: Iterable[Host], source: object) -> Nodes:
    # A scheduler's node file repeats each name once for every slot.
    distinct = list({host.name.lower(): host for host in hosts}.values())
    if not distinct:
        raise BadInput(f"{source} names no host", hint=_FORMS)
    return Nodes("ssh", len(distinct), distinct)


def _hostfile(path: Path, content: str) -> Nodes:
    """One name or range a line. Comments, and MPI's `slots=8` and `:8`, are dropped."""
    names = []
    for number, line in enumerate(content.split("\n"), 1):
        entry = re.sub(r"\s[\w-]+\s*=\s*\S+", "", line.partition("#")[0]).strip()
        names += expand(re.sub(r"^([^:]+):\d+$", r"\1", entry), f"{path}, line {number}")
    return _over_ssh(map(Host, names), path)


def _cluster_file(path: Path, content: str) -> Nodes:
    try:
        data = json.loads(content.replace("{user-id}", json.dumps(getpass.getuser())[1:-1]))
    except (ValueError, RecursionError) as error:
        raise BadInput(f"{path} is not valid JSON: {error}") from None
    listed, variables = data.get("node_dict"), data.get("env_vars") or {}
    if not isinstance(listed, dict) or not isinstance(variables, dict):
        raise BadInput(f"{path} is not a CVS cluster file: `node_dict` and `env_vars` must be objects")

    def filled(key: str, value: object) -> str:
        if not isinstance(value, str | None) or re.search(r"[\x00-\x08\x0e-\x1f]", value or ""):
            raise BadInput(f"{path}: `{key}` must be text, without control codes")
        if re.search(r"<changeme>|\{xx\.|<priv_key_file>", value or "", re.IGNORECASE):
            raise BadInput(f"{path}: `{key}` still holds {value}", hint="Fill in your site's values.")
        return (value or "").strip()

    hosts = []
    for name, entry in listed.items():
        if not name.startswith("_"):
            name = _checked(filled("node_dict", name), path)
            address = filled("vpc_ip", entry.get("vpc_ip") if isinstance(entry, dict) else None)
            hosts.append(Host(name, None if address.upper() in ("", "NA") else _checked(address, path)))
    options = []
    if user := filled("username", data.get("username")):
        options += ["-l", user]
    if key := filled("priv_key_file", data.get("priv_key_file")):
        options += ["-i", str(path.absolute().parent / os.path.expanduser(key))]
    variables = {name: filled(name, str(value)) for name, value in variables.items() if name[:1] != "_"}
    for name in variables:
        if not VARIABLE_NAME.fullmatch(name):
            raise BadInput(f"{path}: `{name}` in env_vars cannot be a variable")
    return replace(_over_ssh(hosts, path), options=options, file_variables=variables)


def _checked(name: str, source: object) -> str:
    if not _HOST.fullmatch(name):
        raise BadInput(f"{source}: {name[:80]!r} is not a host name", hint=_FORMS)
    if re.fullmatch(r"[^:]+:\d+", name):
        raise BadInput(f"{source}: {name} has a port", hint="Set `Port` for it in ~/.ssh/config.")
    return name


def expand(text: str, source: object) -> list[str]:
    """The names in a list such as `a[01-03,7]-ib,b`, which is how Slurm writes them."""
    names: list[str] = []
    for entry in re.findall(r"(?:\[[^\]]*\]|[^\s,])+", text):
        parts = re.split(r"\[([^\]]*)\]", entry)
        choices = [_numbers(part, source) if index % 2 else [part] for index, part in enumerate(parts)]
        for pieces in itertools.product(*choices):
            names.append(_checked("".join(pieces), source))
            if len(names) > MOST_NODES:
                raise BadInput(f"{source} names more than {MOST_NODES} hosts")
    return names


def _numbers(ranges: str, source: object) -> list[str]:
    numbers: list[str] = []
    for part in ranges.split(","):
        found = re.fullmatch(r"\s*([0-9]{1,9})(?:-([0-9]{1,9}))?\s*", part)
        if not found or int(found[2] or found[1]) < int(found[1]):
            raise BadInput(f"{source}: [{ranges[:80]}] is not a range of rising numbers", hint=_FORMS)
        span = range(int(found[1]), int(found[2] or found[1]) + 1)
        numbers += [str(number).zfill(len(found[1])) for number in span[: MOST_NODES + 1 - len(numbers)]]
    return numbers


def fold(names: Iterable[str]) -> str:
    """The reverse of `expand`, so that the result can be pasted after --hosts."""
    groups: dict[tuple[str, str], list[str]] = {}
    for name in names:
        found = re.fullmatch(r"(.*?)([0-9]{1,9})([^0-9]*)", name)
        head, number, tail = found.groups() if found else (name, "", "")
        groups.setdefault((head, tail if number else "\0"), []).append(number)
    folded = []
    for (head, tail), numbers in groups.items():
        if len(numbers) == 1 or tail == "\0":
            folded.append(head + numbers[0] + tail.strip("\0"))
            continue
        runs: list[list[str]] = []
        for number in sorted(numbers, key=lambda each: (len(each), each)):
            if runs and number == str(int(runs[-1][-1]) + 1).zfill(len(runs[-1][0])):
                runs[-1].append(number)
            else:
                runs.append([number])
        spans = (run[0] if len(run) == 1 else f"{run[0]}-{run[-1]}" for run in runs)
        folded.append(f"{head}[{','.join(spans)}]{tail}")
    return ",".join(folded)


def counted(names: Sequence[str]) -> str:
    """The folded names, and their number where it is hard to see. A very long list is cut short."""
    folded = fold(names)
    folded = folded if len(folded) <= _LONGEST_LIST else folded[:_LONGEST_LIST].rpartition(",")[0] + ",..."
    return f"{folded} ({len(names)} nodes)" if len(names) > 2 else folded


def abridged(names: Sequence[str]) -> str:
    return fold(names) if len(fold(names)) <= _LONGEST_LIST else counted(names)
