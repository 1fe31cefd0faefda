"""Where ranks run: on scripts/testcluster, or on this machine alone."""

import os
import re
import shutil
import subprocess
import sys
import tempfile
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path

ROOT = Path(__file__).resolve().parents[2]
BUILD = ROOT / "build" / "bench"
RINGD = str(ROOT / "bin" / "ringd")
CORES = len(os.sched_getaffinity(0))

TESTCLUSTER = str(ROOT / "scripts" / "testcluster")
NODES = ("node01", "node02", "node03", "node04")
MAX_RANKS_PER_NODE = 64
# Inside the cluster only a timeout of its own can end a launcher.
DEADLINE = ["timeout", "--kill-after=5", "600"]


class RunError(Exception):
    """A command failed."""


def say(text: str) -> None:
    print(text, file=sys.stderr, flush=True)


def run(command: list[str], env: dict[str, str] | None = None) -> str:
    """Returns the standard output of a command that must succeed."""
    try:
        done = subprocess.run(command, env=env, stdin=subprocess.DEVNULL, capture_output=True, text=True, check=False)
    except OSError as error:
        raise RunError(str(error)) from error
    if done.returncode != 0:
        raise RunError(f"{' '.join(command)} exited with code {done.returncode}:\n{done.stderr[-2000:]}")
    return done.stdout


def ranks_per_node(layout: str) -> list[int]:
    """Reads NODESxRANKS, such as 2x2, or each node's ranks, such as 3+1+1. Either may end in -bound or -grouped."""
    ranks, layout = [], re.sub(r"-(bound|grouped)$", "", layout)
    if even := re.fullmatch(r"([1-9])x([1-9][0-9]?)", layout):
        ranks = [int(even[2])] * int(even[1])
    elif re.fullmatch(r"[1-9][0-9]?(\+[1-9][0-9]?)+", layout):
        ranks = [int(count) for count in layout.split("+")]
    if not ranks or len(ranks) > len(NODES) or max(ranks) > MAX_RANKS_PER_NODE:
        raise ValueError(f"bad layout {layout!r}; write 2x2 or 3+1+1, with up to {len(NODES)} nodes of {MAX_RANKS_PER_NODE} ranks")
    return ranks


def placed(layout: str) -> list[str]:
    """What a launcher starts each rank through."""
    how = layout.partition("-")[2]
    return [str(Path(__file__).with_name("place")), how] if how else []


@dataclass(frozen=True)
class Hosts:
    clustered: bool
    env: dict[str, str]

    def can_place(self, layout: str) -> bool:
        return self.clustered or len(ranks_per_node(layout)) == 1

    def on(self, host: str, command: list[str]) -> list[str]:
        return [*([TESTCLUSTER, "exec", host] if self.clustered else []), *DEADLINE, *command]

    def slots(self, layout: str) -> str:
        """The host list of an mpirun."""
        names = NODES if self.clustered else ("localhost",)
        return ",".join(f"{names[node]}:{ranks}" for node, ranks in enumerate(ranks_per_node(layout)))

    def srun(self, layout: str) -> list[str]:
        places = [NODES[node] for node, ranks in enumerate(ranks_per_node(layout)) for _ in range(ranks)]
        return ["srun", "--quiet", "--overcommit", f"-n{len(places)}", "-m", "arbitrary", "-w", ",".join(places)]

    def ringd_run(self, layout: str) -> list[str]:
        if self.clustered:
            return [*self.srun(layout), *placed(layout), RINGD, "run", "--"]
        return [RINGD, "run", "-n", str(sum(ranks_per_node(layout))), "--", *placed(layout)]

    def avoid_bbr(self) -> None:
        """ringd takes its own sockets off BBR, so the peers get the same favour. A namespace may always choose Reno."""
        setting = Path("/proc/sys/net/ipv4/tcp_congestion_control")
        if setting.read_text().startswith("bbr"):
            for node in NODES:
                run(self.on(node, ["sh", "-c", f"echo reno >{setting}"]), self.env)

    @contextmanager
    def shaped(self, rate: str = "1gbit") -> Iterator[None]:
        """Limits what each node sends."""
        bucket = ["tbf", "rate", rate, "burst", "256kb", "latency", "20ms"]
        for node in NODES:
            run(self.on(node, ["tc", "qdisc", "add", "dev", "eth0", "root", *bucket]), self.env)
        yield
        for node in NODES:
            run(self.on(node, ["tc", "qdisc", "del", "dev", "eth0", "root"]), self.env)


def cluster_obstacle() -> str | None:
    if os.geteuid() != 0:
        return "root"
    path = os.environ.get("PATH", "") + ":/usr/sbin"
    return next((tool for tool in ("slurmctld", "slurmd", "munged", "nft") if not shutil.which(tool, path=path)), None)


@contextmanager
def open_hosts(clustered: bool, nodes: int = len(NODES)) -> Iterator[Hosts]:
    # The cluster's sockets need a short path, which TMPDIR may not be.
    with tempfile.TemporaryDirectory(prefix="ringd", dir="/tmp") as folder:
        env = os.environ | {"OMPI_ALLOW_RUN_AS_ROOT": "1", "OMPI_ALLOW_RUN_AS_ROOT_CONFIRM": "1"}
        if not clustered:
            yield Hosts(clustered, env)
            return
        env |= {"TC_DIR": f"{folder}/tc", "TC_SHARE": f"{folder}:{ROOT}", "HOME": folder}
        try:
            run([TESTCLUSTER, "up", str(max(nodes, len(NODES)))], env)
            hosts = Hosts(clustered, env)
            hosts.avoid_bbr()
            yield hosts
        finally:
            run([TESTCLUSTER, "down"], env)
