"""A result as JUnit XML: a suite for each run, and a case for each check."""

import re
from xml.etree import ElementTree

from rocm_jax_install.report.result import Result
from rocm_jax_install.report.summary import describe

_NOT_XML = re.compile("[\x00-\x08\x0b\x0c\x0e-\x1f\ud800-\udfff\ufffe\uffff]")


def render(result: Result) -> str:
    root = ElementTree.Element("testsuites", name=result.title)
    for run in result.runs:
        suite = ElementTree.SubElement(root, "testsuite", name=run.name, time=f"{run.seconds or 0:.3f}")
        if run.skipped:
            case = ElementTree.SubElement(suite, "testcase", classname=run.name, name="run")
            ElementTree.SubElement(case, "skipped", message=run.skipped)
        for check in run.checks:
            case = ElementTree.SubElement(suite, "testcase", classname=run.name, name=check.name)
            if tag := {"FAIL": "failure", "INCOMPLETE": "error", "N/A": "skipped"}.get(check.status):
                ElementTree.SubElement(case, tag, message=describe(check) or "no value")
            else:
                ElementTree.SubElement(case, "system-out").text = f"{check.status} {describe(check)}"
    if not result.complete:
        suite = ElementTree.SubElement(root, "testsuite", name="bench")
        case = ElementTree.SubElement(suite, "testcase", classname="bench", name="complete")
        ElementTree.SubElement(case, "error", message="the bench did not reach its end")
    counted = {"tests": "testcase", "failures": "failure", "errors": "error", "skipped": "skipped"}
    for element in (root, *root):
        element.attrib |= {name: str(len(element.findall(f".//{tag}"))) for name, tag in counted.items()}
    ElementTree.indent(root)
    text = _NOT_XML.sub("\ufffd", ElementTree.tostring(root, encoding="unicode"))
    return f'<?xml version="1.0" encoding="utf-8"?>\n{text}\n'
