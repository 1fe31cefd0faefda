"""How long a job with a spare takes from a loss until all its new ranks have started."""

import json
import os
import signal
import statistics
import time

from daemons import Job, start
from hosts import DEADLINE, RINGD, Hosts, ranks_per_node, run

DEAD_AFTER_SECONDS, ROUNDS = 10, 3
# A rank says when it has started, and then sums. Like most frameworks' ranks, it does not end at once on TERM.
RANK = f"""echo "$(date +%s.%N) $RANK $$"; trap '' TERM; {RINGD} bench --sizes=8 --idle=1h >/dev/null; sleep 60"""


def await_ranks(job: Job, count: int) -> tuple[float, int]:
    """Returns when the last has started, and the pid of rank 0."""
    lines = [job.line().split() for _ in range(count)]
    return max(float(line[0]) for line in lines), next(int(line[2]) for line in lines if line[1] == "0")


def seconds_after(hosts: Hosts, ranks: list[int], victim: str, how: signal.Signals) -> float:
    layout = ",".join(map(str, [*ranks, max(ranks)]))
    flags = ["--layout", layout, "--spares=1", f"--dead-after={DEAD_AFTER_SECONDS}s"]
    with start([*DEADLINE, RINGD, "run", *flags, "--", "sh", "-c", RANK], hosts.env) as job:
        _, pid = await_ranks(job, sum(ranks))
        time.sleep(2)
        if victim == "daemon":
            pid = first_daemon(job, len(ranks) + 1)
        began = time.time()
        os.kill(pid, how)
        seconds = await_ranks(job, sum(ranks))[0] - began
        time.sleep(0.5)
        job.process.send_signal(signal.SIGINT)
        job.process.wait()
    return seconds


def first_daemon(job: Job, count: int) -> int:
    pids = {int(folder.name) for folder in job.daemons(count)}
    return next(pid for seen in json.loads(run([RINGD, "status", "--json"]))["jobs"] if (pid := seen["daemon"]["pid"]) in pids)


def times(hosts: Hosts, layout: str) -> dict[str, float]:
    losses = {
        "Rank 0 is killed (s)": ("rank", signal.SIGKILL),
        "Its daemon is killed (s)": ("daemon", signal.SIGKILL),
        "Its daemon falls silent (s)": ("daemon", signal.SIGSTOP),
    }
    ranks = ranks_per_node(layout)
    return {name: statistics.median(seconds_after(hosts, ranks, *loss) for _ in range(ROUNDS)) for name, loss in losses.items()}
