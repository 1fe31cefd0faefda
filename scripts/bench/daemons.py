"""What the daemons themselves cost: start-up, connections, memory and idle CPU."""

import json
import os
import subprocess
import tempfile
import time
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from pathlib import Path
from typing import IO

from hosts import DEADLINE, RINGD, Hosts, RunError, ranks_per_node

ONCE = [RINGD, "bench", "--once", "--json", "--sizes"]
# More calls than anyone waits for, which keep the daemons alive while they are looked at.
ENDLESS = ",8" * 10_000
SETTLE_SECONDS, IDLE_SECONDS = 2, 10
# By then the links that only served start-up have closed.
LINKS_CLOSE_SECONDS = 5


@dataclass
class Job:
    process: subprocess.Popen[str]
    errors: IO[str]

    def fail(self, what: str) -> RunError:
        self.errors.seek(0)
        return RunError(f"{what}:\n{self.errors.read(2000)}")

    def line(self) -> str:
        if not self.process.stdout or not (line := self.process.stdout.readline()):
            raise self.fail("the job ended early")
        return line

    def await_result(self) -> None:
        if json.loads(self.line())["wrong"]:
            raise self.fail("a result was wrong")

    def daemons(self, count: int) -> list[Path]:
        """The /proc folders of the daemons below this job's process."""
        children: dict[str, list[Path]] = {}
        for folder in Path("/proc").glob("[0-9]*"):
            with suppress(OSError):  # it has exited
                children.setdefault(stat(folder)[1], []).append(folder)
        family = list(children.get(str(self.process.pid), []))
        for folder in family:
            family += children.get(folder.name, [])
        found = [folder for folder in family if (folder / "cmdline").read_bytes().split(b"\0")[1:2] == [b"daemon"]]
        if len(found) != count:
            raise self.fail(f"found {len(found)} of {count} daemons")
        return found


@contextmanager
def start(command: list[str], env: dict[str, str]) -> Iterator[Job]:
    with (
        tempfile.TemporaryFile("a+") as errors,
        subprocess.Popen(command, env=env, stdin=subprocess.DEVNULL, stdout=subprocess.PIPE, stderr=errors, text=True) as p,
    ):
        try:
            yield Job(p, errors)
        finally:
            p.terminate()
            p.communicate()


def stat(process: Path) -> list[str]:
    """The fields that follow the command's name, from the state on."""
    return (process / "stat").read_text(errors="replace").rpartition(")")[2].split()


def peak_mib(process: Path) -> float:
    return int((process / "status").read_text().partition("VmHWM:")[2].split()[0]) / 1024


def cpu_seconds(process: Path) -> float:
    return sum(map(int, stat(process)[11:13])) / os.sysconf("SC_CLK_TCK")


def count_connections(daemons: list[Path]) -> list[int]:
    established = set()
    for table in Path("/proc/net").glob("tcp*"):
        rows = (line.split() for line in table.read_text().splitlines())
        established |= {f"socket:[{row[9]}]" for row in rows if row[3] == "01"}
    counts = [0] * len(daemons)
    for index, daemon in enumerate(daemons):
        for descriptor in (daemon / "fd").iterdir():
            with suppress(FileNotFoundError):  # it has been closed
                counts[index] += os.readlink(descriptor) in established
    return counts


def on_loopback(ranks: list[int]) -> list[str]:
    return [*DEADLINE, RINGD, "run", "--layout", ",".join(map(str, ranks)), "--"]


def startup(hosts: Hosts, layout: str) -> dict[str, float]:
    stamped = ["sh", "-c", 'date +%s.%N; exec "$@"', "sh", RINGD, "run", "--", *ONCE, "8"]
    with start(hosts.on("head", [*hosts.srun(layout), *stamped]), hosts.env) as job:
        starts = []
        while not (line := job.line()).startswith("{"):
            starts.append(float(line))
        seconds = time.time() - min(starts)
        if job.process.wait() != 0:
            raise job.fail("the job failed")
    return {"First process to first result (ms)": seconds * 1000}


def scale(hosts: Hosts, layout: str) -> dict[str, float]:
    nodes = int(layout.removesuffix("x1"))
    begun = time.monotonic()
    with start([*on_loopback([1] * nodes), *ONCE, "8,4M" + ENDLESS], hosts.env) as job:
        job.await_result()
        seconds = time.monotonic() - begun
        job.await_result()
        time.sleep(LINKS_CLOSE_SECONDS)
        daemons = job.daemons(nodes)
        connections = count_connections(daemons)
        return {
            "Start to first checked result (s)": seconds,
            "Connections per daemon, mean": sum(connections) / nodes,
            "Connections, most": max(connections),
            "Peak memory of a daemon (MiB)": max(map(peak_mib, daemons)),
        }


def footprint(hosts: Hosts, layout: str) -> dict[str, float]:
    ranks = ranks_per_node(layout)
    with start([*on_loopback(ranks), *ONCE, "256M" + ENDLESS], hosts.env) as job:
        job.await_result()
        memory = max(map(peak_mib, job.daemons(len(ranks))))
    with start([*on_loopback(ranks), RINGD, "bench", "--sizes=8", "--idle=1h"], hosts.env) as job:
        time.sleep(SETTLE_SECONDS)
        before = {daemon: cpu_seconds(daemon) for daemon in job.daemons(len(ranks))}
        time.sleep(IDLE_SECONDS)
        used = max(cpu_seconds(daemon) - seconds for daemon, seconds in before.items())
    return {"Peak memory of a daemon at 256 MiB (MiB)": memory, "Idle daemon (% of a core)": 100 * used / IDLE_SECONDS}
