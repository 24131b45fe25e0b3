"""Which nodes to use: from a count, a list with ranges, a hostfile or a CVS cluster file."""

import getpass
import itertools
import os
import re
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, field, replace
from pathlib import Path

from rocm_jax_install.base import console
from rocm_jax_install.base.errors import BadInput
from rocm_jax_install.base.text import read_text

MOST_NODES = 10_000
_LONGEST_LIST = 100
VARIABLE_NAME = re.compile(r"[A-Za-z_][A-Za-z0-9_]*")
_HOST = re.compile(r"(\w[\w.@-]*@)?[\w:][\w.:%-]*", re.ASCII)
_FORMS = "Give names (node1,node2), ranges (node[01-16,20]), a hostfile or a CVS cluster file."
_CLUSTER_KEYS = (
    *("username", "priv_key_file", "env_vars", "node_dict"),
    *("head_node_dict", "orchestrator", "container", "racks"),
)
_IP_ADDRESS = re.compile(r"\d+(\.\d+){3}")


@dataclass(frozen=True)
class Host:
    name: str
    # Where the other nodes reach it, if not where we do.
    address: str | None = None


@dataclass(frozen=True)
class Nodes:
    """The nodes to run on, and how to reach them. The default is this machine alone."""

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
    # Whether jobs run from a copy of the generation on each node's own disk.
    # None leaves it to the kinds of the file systems.
    node_local: bool | None = None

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
        is_json = content.lstrip().startswith("{") or '"node_dict"' in content
        return _cluster_file(path, content) if is_json else _hostfile(path, content)
    if "/" in text or text.endswith((".json", ".txt")):
        raise BadInput(f"--hosts: there is no file {path}", hint=_FORMS)
    return _over_ssh(list(map(Host, expand(text, "--hosts"))), "--hosts")


def _over_ssh(hosts: Sequence[Host], source: object) -> Nodes:
    if not hosts:
        raise BadInput(f"{source} names no host", hint=_FORMS)
    _check_limit(len(hosts), source)
    seen: set[str] = set()
    for host in hosts:
        if host.name.lower() in seen:
            raise BadInput(f"{source} names {host.name} twice")
        seen.add(host.name.lower())
    return Nodes("ssh", len(hosts), hosts)


def _check_limit(count: int, source: object) -> None:
    if count > MOST_NODES:
        raise BadInput(f"{source} names more than {MOST_NODES} hosts")


def _hostfile(path: Path, content: str) -> Nodes:
    """Names or ranges. A scheduler's node file may repeat a name once for every slot."""
    entries: set[str] = set()
    names: list[str] = []
    for number, line in enumerate(content.split("\n"), 1):
        entry = _without_slots(line.partition("#")[0])
        if entry.lower() not in entries:
            entries.add(entry.lower())
            on_line = expand(entry, f"{path}, line {number}")
            if len({bool(_IP_ADDRESS.fullmatch(name)) for name in on_line}) > 1 and "," not in entry:
                raise BadInput(
                    f"{path}, line {number}: an address beside a name may be one node or two",
                    hint="Give each node once, on a line of its own.",
                )
            names += on_line
            _check_limit(len(names), path)
    return _over_ssh(list({name.lower(): Host(name) for name in names}.values()), path)


def _without_slots(line: str) -> str:
    """Drops `slots=8` and `:8` (MPI), a count after the name (LSF), and Grid Engine's queue after that."""
    line = re.sub(r"\s[\w-]+\s*=\s*\S+", "", " ".join(line.split()))
    line = re.sub(r"^(\S+) \d+ \S+@\S+ \S+$", r"\1", line)
    line = re.sub(r"(?<=[^\s,]) [1-9]\d*(?= |$)", "", line)
    return re.sub(r"^([^:]+):\d+$", r"\1", line)


def _cluster_file(path: Path, content: str) -> Nodes:
    # It loads pydantic, which the other ways to name nodes do without.
    from rocm_jax_install.base import json_files

    repeated: list[str] = []
    data = json_files.parse_object(content, path, on_repeat=repeated.append)
    json_files.warn_of_unknown_keys(data, _CLUSTER_KEYS, path)
    listed, given = data.get("node_dict"), data.get("env_vars") or {}
    if not isinstance(listed, dict) or not isinstance(given, dict):
        raise BadInput(f"{path} is not a CVS cluster file: `node_dict` and `env_vars` must be objects")

    def filled(key: str, value: object) -> str:
        if not isinstance(value, str | None) or re.search(r"[\x00-\x08\x0e-\x1f]", value or ""):
            raise BadInput(f"{path}: `{key}` must be text, without control codes")
        if re.search(r"<changeme>|\{xx\.|<priv_key_file>", value or "", re.IGNORECASE):
            raise BadInput(f"{path}: `{key}` still holds {value}", hint="Fill in your site's values.")
        return (value or "").strip().replace("{user-id}", getpass.getuser())

    hosts = []
    for key, entry in listed.items():
        name = _checked(filled("node_dict", key), path)
        if not isinstance(entry, dict | None):
            raise BadInput(f'{path}: `node_dict.{name}` must be an object, such as {{"vpc_ip": "NA"}}')
        json_files.warn_of_unknown_keys(
            entry or {}, ("vpc_ip", "bmc_ip", "rack_id"), path, f"node_dict.{name}"
        )
        address = filled("vpc_ip", (entry or {}).get("vpc_ip"))
        hosts.append(Host(name, None if address.upper() in ("", "NA") else _checked(address, path)))
    for key in repeated:
        if key in listed or key == "node_dict":
            raise BadInput(f"{path} names {key} twice", hint="Correct or remove one of the two entries.")
        console.warn(f"{path} gives `{key}` twice; the last one counts")
    options = []
    if environ := filled("username", data.get("username")):
        options += ["-l", environ]
    if key := filled("priv_key_file", data.get("priv_key_file")):
        options += ["-i", str(path.absolute().parent / os.path.expanduser(key))]
    variables = {}
    for name, value in given.items():
        if not VARIABLE_NAME.fullmatch(name):
            raise BadInput(f"{path}: `{name}` in env_vars cannot be a variable")
        try:
            variables[name] = filled(name, json_files.variable_value(value))
        except ValueError as error:
            raise BadInput(f"{path}: env_vars.{name}: {error}") from None
    return replace(_over_ssh(hosts, path), options=options, file_variables=variables)


def _checked(name: str, source: object) -> str:
    if not _HOST.fullmatch(name):
        raise BadInput(f"{source}: {name[:80]!r} is not a host name", hint=_FORMS)
    if name.isdecimal():
        hint = "For a number of nodes, use --nodes N. A range looks like node[01-16,20]."
        raise BadInput(f"{source}: {name} is a number, not a host name", hint=hint)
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
            _check_limit(len(names), source)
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
