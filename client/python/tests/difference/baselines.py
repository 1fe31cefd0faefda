"""Keeps the outcomes of plain runs in the venv, since they owe nothing to ringd and take a third of the time."""

import dataclasses
import functools
import hashlib
import importlib.metadata
import json
import os
import sys
from pathlib import Path

from difference.harness import Outcome

FOLDER = Path(sys.prefix, "baselines")
TESTS = Path(__file__).parents[1]


@functools.cache
def _circumstances():
    """All that a plain run depends on, besides its command line."""
    packages = sorted(f"{package.name} {package.version}" for package in importlib.metadata.distributions())
    files = sorted(path for folder in ("stock", "difference") for path in (TESTS / folder).iterdir() if path.is_file())
    return repr([sys.version, _processor(), packages, [path.read_bytes() for path in files]])


def _processor():
    return [line for line in Path("/proc/cpuinfo").read_text().splitlines() if line.startswith(("model name", "CPU part"))]


def remembered(line, run):
    """Returns what run() gave for this command line before, or else calls it. A failure is not kept."""
    path = FOLDER / hashlib.sha256(f"{line} {_circumstances()}".encode()).hexdigest()
    if path.exists():
        return Outcome(**json.loads(path.read_text()))
    outcome = run()
    if not any(outcome.codes):
        FOLDER.mkdir(exist_ok=True)
        draft = path.with_suffix(f".{os.getpid()}")
        draft.write_text(json.dumps(dataclasses.asdict(outcome)))
        draft.replace(path)
    return outcome
