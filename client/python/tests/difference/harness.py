"""Runs a program plain, replaced and watched, and requires the same output and exit codes."""

import difflib
import math
import os
import re
from dataclasses import dataclass

import pytest

FLOAT = re.compile(r"(-?\d+\.\d+(?:e[-+]\d+)?|-?\d+e[-+]\d+)")
COMPLAINT = re.compile(r"\blevel=(WARN|ERROR)\b")


@dataclass(frozen=True)
class Mode:
    name: str
    # What turns the mode on: a variable, or else a flag of ringd run.
    variable: str = ""
    flag: str = ""
    # The words of the one line in which ringd says that the mode is on, and the level that shows this line.
    proof: str = ""
    log_level: str = ""

    def variables(self, *, has_flag=False):
        switch = {self.variable: "1"} if self.variable and not has_flag else {}
        return switch | ({"RINGD_LOG_LEVEL": self.log_level} if self.log_level else {})


PLAIN = Mode("plain")
REPLACED = Mode("replaced", "RINGD_REPLACE_BACKEND", "--replace-backend", "ringd carries")
WATCHED = Mode("watched", "RINGD_WATCH", "--watch", "ringd watches", "info")
# The program itself asks for the backend "ringd".
NAMED = Mode("named")


@dataclass
class Outcome:
    codes: list
    # The lines that each rank has written, by a name for that rank.
    outputs: dict[str, list[str]]
    log: str


def require_same(run, **options):
    """Fails the test with what find_differences finds."""
    if found := find_differences(run, **options):
        pytest.fail(found, pytrace=False)


def find_differences(run, *, modes=(REPLACED, WATCHED), code=0, tolerance=0, healthy=True):
    """Calls run(mode) for an Outcome in each mode, and returns a report, which is empty if all is well.

    code is the highest exit code of the plain run. tolerance is for floats, in jobs where the order of a sum matters.
    Only a job that is not healthy may make ringd warn. DIFFERENCE_MODES=watched, say, leaves out the other mode.
    """
    plain = run(PLAIN)
    if not set(plain.codes) <= {0, code} or code not in plain.codes or not any(plain.outputs.values()):
        return _report(PLAIN, [f"the program itself is at fault: exit codes {plain.codes}, output {plain.outputs}"], plain)
    reports = [_report(PLAIN, _problems_in_log(PLAIN, plain.log, healthy), plain)]
    wanted = os.environ.get("DIFFERENCE_MODES")
    for mode in modes:
        if not wanted or mode.name in wanted:
            outcome = run(mode)
            reports.append(_report(mode, _departures(plain, outcome, tolerance) + _problems_in_log(mode, outcome.log, healthy), outcome))
    return "".join(reports)


def _report(mode, problems, outcome):
    return "\n".join([f"==== {mode.name} ====", *problems, "---- its log ----", outcome.log[-12000:], ""]) if problems else ""


def _departures(plain, outcome, tolerance):
    problems = [f"exit codes {outcome.codes}, not {plain.codes}"] if outcome.codes != plain.codes else []
    for name in sorted(plain.outputs | outcome.outputs):
        wanted, got = plain.outputs.get(name, []), outcome.outputs.get(name, [])
        if len(wanted) != len(got) or not all(_is_alike(*pair, tolerance) for pair in zip(wanted, got, strict=True)):
            changes = list(difflib.unified_diff(wanted, got, n=0, lineterm=""))[2:]
            problems.append(f"{name} differs (- plain, + here):")
            for sign in "-+":
                problems += [f"  {line[:400]}" for line in changes if line.startswith(sign)][:8]
    return problems


def _is_alike(wanted, got, tolerance):
    if not tolerance:
        return wanted == got
    wanted, got = FLOAT.split(wanted), FLOAT.split(got)
    floats = zip(map(float, wanted[1::2]), map(float, got[1::2]), strict=True)
    return wanted[::2] == got[::2] and all(math.isclose(*pair, rel_tol=tolerance, abs_tol=tolerance / 10) for pair in floats)


def _problems_in_log(mode, log, healthy):
    lines = log.splitlines()
    # On a busy machine one node's ranks may import for longer than --dead-after. That warning is true, and its job goes on.
    complaints = [line for line in lines if COMPLAINT.search(line) and "still waiting for the group to form" not in line]
    problems = [f"ringd complains: {line}" for line in complaints if healthy]
    # A second line would come from a child or an outsider that has been drawn in.
    for other in (REPLACED, WATCHED) if mode is not NAMED else ():
        count, wanted = sum(other.proof in line and "level=INFO" in line for line in lines), int(other is mode)
        if count != wanted:
            problems.append(f"{count} lines of the log say {other.proof!r}, not {wanted}")
    return problems
