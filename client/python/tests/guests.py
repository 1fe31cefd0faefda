"""What the tests of JAX and MPI programs share."""

import contextlib
import json
import os
import subprocess
import time
from pathlib import Path

from cluster import missing
from ranks import ROOT, clean_environment

CACHE = Path(os.environ.get("XDG_CACHE_HOME") or Path.home() / ".cache", "ringd")
RINGD = ROOT / "bin/ringd"


def python_with_jax():
    """It lacks the package ringd, as the Python of one who has installed an archive does."""
    if not (python := CACHE / "jax/bin/python").exists():
        missing("JAX and mpi4py, from make jax-venv")
    return python


class Background:
    """A job on this machine that a test looks at while it runs."""

    def __init__(self, folder, *command, **variables):
        self.folder, self.name = folder, f"guest{os.getpid()}-{time.monotonic_ns()}"
        self.environment = clean_environment(RINGD_JOB=self.name, **variables)
        with (folder / "log").open("w") as log:
            self.process = subprocess.Popen(command, cwd=folder, env=self.environment, stdin=subprocess.DEVNULL, stdout=log, stderr=log)

    def __enter__(self):
        return self

    def __exit__(self, *_):
        self.process.terminate()
        with contextlib.suppress(subprocess.TimeoutExpired):
            self.process.wait(20)
        self.process.kill()

    def log(self):
        return (self.folder / "log").read_text()

    def status(self):
        """Returns nothing until the job has a daemon."""
        asked = subprocess.run([RINGD, "status", "--json", self.name], env=self.environment, capture_output=True, text=True, timeout=60)
        return next(iter(json.loads(asked.stdout or "{}").get("jobs", [])), {})

    def wait_for(self, condition):
        deadline = time.monotonic() + 120
        while True:
            is_running = self.process.poll() is None  # first, since the job's end may be what the condition needs
            if found := condition():
                return found
            assert is_running and time.monotonic() < deadline, self.log()
            time.sleep(0.1)

    def culprits(self):
        return [(culprit["rank"], culprit["state"]) for culprit in self.status().get("culprits", [])]

    def end(self):
        return self.process.wait(120)

    def has_failed(self):
        """Open MPI 4's mpirun may deadlock as it ends a failed job, also without ringd. Its dead ranks then show how they ended."""
        if self.process.poll() is not None:
            return self.process.returncode != 0
        try:
            children = Path(f"/proc/{self.process.pid}/task/{self.process.pid}/children").read_text().split()
            ranks = [Path(f"/proc/{pid}/stat").read_text().rpartition(")")[2].split() for pid in children]
        except OSError:  # one has just been reaped
            return False
        shows_failure = any(exit_status != "0" for *_, exit_status in ranks) or "exited with code" in self.log()
        return shows_failure and all(state == "Z" for state, *_ in ranks)
