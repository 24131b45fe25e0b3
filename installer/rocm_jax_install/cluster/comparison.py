"""`doctor` on many nodes: where they differ, and what was found on which."""

import json
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any

from rocm_jax_install.base import console
from rocm_jax_install.base.errors import UnfitHost
from rocm_jax_install.base.text import format_table
from rocm_jax_install.cluster import hosts, installer, variables
from rocm_jax_install.cluster.hosts import Nodes
from rocm_jax_install.cluster.session import connect, grouped, without_name

_SECONDS = 600
_MOST_VALUES = 6
_SEVERITIES = ("error", "warning", "note")


@dataclass(frozen=True)
class Comparison:
    # What `doctor --json` printed on each node, and the reason for each node that printed nothing.
    reports: Mapping[str, Any]
    missing: Mapping[str, str]
    exit_code: int

    def values(self) -> dict[str, dict[str, list[str]]]:
        """For each fact, its values and their nodes, the commonest first."""
        table = {}
        for fact in dict.fromkeys(fact for report in self.reports.values() for fact in report["facts"]):
            nodes: dict[str, list[str]] = {}
            for name, report in self.reports.items():
                nodes.setdefault(report["facts"].get(fact, "unknown"), []).append(name)
            table[fact] = dict(sorted(nodes.items(), key=lambda pair: -len(pair[1])))
        return table

    def differences(self) -> dict[str, dict[str, list[str]]]:
        return {fact: values for fact, values in self.values().items() if len(values) > 1}

    def as_data(self) -> dict[str, Any]:
        return {
            "format": 1,
            "differences": self.differences(),
            "missing": self.missing,
            "nodes": self.reports,
        }

    def as_text(self) -> str:
        differences, count = self.differences(), len(self.reports)
        same = [
            [fact.replace("_", " "), *values] for fact, values in self.values().items() if len(values) == 1
        ]
        parts = [f"The same on {hosts.fold(self.reports)}:\n{_indented(same)}"] if same else []
        for fact, values in differences.items():
            rows = [[value, hosts.counted(names)] for value, names in values.items()]
            if len(rows) > _MOST_VALUES:
                rows[_MOST_VALUES:] = [["...", f"{len(rows) - _MOST_VALUES} more values; --json has them"]]
            parts.append(f"differs: {fact.replace('_', ' ')}\n{_indented(rows)}")
        parts += self._findings()
        parts += [f"error: no report from {line}" for line in grouped(self.missing)]
        unfit = [
            name
            for name, report in self.reports.items()
            if any(finding["severity"] == "error" for finding in report["findings"])
        ]
        verdict = f"{count} of {count + len(self.missing)} nodes answered"
        verdict += f", and they differ in {len(differences)} ways." if differences else ", and none differs."
        bad = [*unfit, *self.missing]
        verdict += f" Not fit to train: {hosts.fold(bad)}." if bad else " Nothing found that stops a job."
        return console.plain("\n\n".join([*parts, verdict.replace(" 1 ways", " one way")]))

    def _findings(self) -> list[str]:
        """Each finding once, with its nodes. Messages that differ only in a figure or a name go together."""
        groups: dict[tuple[int, str, str], dict[str, Any]] = {}
        for name, report in self.reports.items():
            for finding in report["findings"]:
                message = without_name(without_name(finding["message"], name), report["host"])
                shape = "".join(letter for letter in message if not letter.isdigit())
                key = (_SEVERITIES.index(finding["severity"]), finding["check"], shape)
                groups.setdefault(key, {}).setdefault(name, finding)
        texts = []
        for _, found in sorted(groups.items()):
            name, first = next(iter(found.items()))
            varies = any(each["message"] != first["message"] for each in found.values())
            lines = [f"{first['severity']}: {first['message']}", f"  on {hosts.counted(list(found))}"]
            if varies:
                lines[1] += f"; these are the words of {name}"
            if first["fix"]:
                lines.append(f"  fix: {first['fix']}")
            texts.append("\n".join(lines))
        return texts


def _indented(rows: list[list[str]]) -> str:
    return "\n".join(f"  {line}" for line in format_table(rows).split("\n"))


def examine(request: Nodes, environ: Mapping[str, str], arguments: Sequence[str]) -> Comparison:
    """Run `doctor ARGUMENTS --json` on every node."""
    with connect(request, environ, None, need_all=False) as session:
        replies = installer.run(
            session,
            {node.rank: ["doctor", *arguments, "--json"] for node in session.nodes},
            {
                node.rank: variables.values(variables.set_by_user(request, node, environ, {}))
                for node in session.nodes
            },
            to_install=False,
            timeout=_SECONDS,
        )
    reports, missing = {}, dict(session.missing)
    for node in session.nodes:
        try:
            reports[node.name] = json.loads(replies[node.rank].stdout)
        except ValueError:
            missing[node.name] = replies[node.rank].complaint
    worst = UnfitHost.exit_code if missing else max(reply.code for reply in replies.values())
    return Comparison(reports, missing, worst)
