"""Elastic training under real Slurm. RINGD_TEST_KILLS sets the number of kills; pytest -s shows the figures."""

import difflib
import json
import os
import random
import statistics
import sys
import time
from pathlib import Path

import pytest
import torch

from cluster import running_cluster
from ranks import ROOT
from test_users import common_weights, regression_alone

KILLS = int(os.environ.get("RINGD_TEST_KILLS", "4"))
DEAD_AFTER = 5
EVERYONE = list(range(6))
EXAMPLE = ROOT / "examples/elastic"


@pytest.fixture(scope="module")
def cluster():
    # A site that ends a step with its first task, unless the script says otherwise.
    with running_cluster(TC_CONF="KillOnBadExit=1\nWaitTime=1") as running:
        yield running


class Job:
    def __init__(self, cluster, variables, flags, *command, script=EXAMPLE / "train.sbatch"):
        self.cluster, self.folder = cluster, cluster.folder()
        sbatch = ["env", *variables.split(), "sbatch", "--parsable", "--output=out", *flags.split()]
        self.id = cluster.on("head", *sbatch, script, *command, cwd=self.folder).strip()

    def __enter__(self):
        return self

    def __exit__(self, *_):
        self.cluster.on("head", "scancel", "--quiet", self.id)

    def output(self):
        return path.read_text() if (path := self.folder / "out").exists() else ""

    def wait_for(self, what, condition):
        deadline = time.monotonic() + 120
        while not (found := condition()):
            assert time.monotonic() < deadline, f"gave up waiting for {what}\n{self.output()[-6000:]}"
            time.sleep(0.1)
        return found

    def end(self):
        def state():
            time.sleep(0.4)
            found = self.cluster.on("head", "squeue", "-h", "-tall", "-j", self.id, "-o%T").strip()
            return found not in ("PENDING", "RUNNING", "COMPLETING") and found

        return self.wait_for("the end of the job", state)


class Logs:
    """Follows what elastic_trainer.py writes."""

    def __init__(self, folder):
        self.folder, self.entries, self.offsets = folder, [[] for _ in EVERYONE], [0 for _ in EVERYONE]

    def of(self, rank):
        if (path := self.folder / f"log-{rank}").exists():
            with path.open("rb") as file:
                file.seek(self.offsets[rank])
                for line in file:
                    if line.endswith(b"\n"):
                        self.entries[rank].append(json.loads(line))
                        self.offsets[rank] += len(line)
        return self.entries[rank]

    def step_of(self, members, after):
        """Gives the time by which all the members had finished a step that only they began, if they have."""
        times = [next((e["time"] for e in self.of(rank) if e["time"] > after and e["members"] == members), None) for rank in members]
        return None not in times and max(times)


def test_three_lines_make_the_example_elastic(cluster):
    plain, elastic = ((folder / "train.py").read_text().splitlines()[1:] for folder in (ROOT / "examples/pytorch", EXAMPLE))
    changes = [line[0] for line in difflib.ndiff(plain, elastic) if line[2:]]
    assert changes.count("+") <= 3 and changes.count("-") <= 3
    with Job(cluster, "", "--ntasks-per-node=1", sys.executable, EXAMPLE / "train.py") as job:
        assert job.end() == "COMPLETED", job.output()
    torch.testing.assert_close(common_weights(job.folder, 3), regression_alone()[0])


def test_the_script_outlives_a_task_and_ends_a_straggler(cluster):
    task = "case $RANK in 0) exit 1 ;; 1) exec sleep 1000 ;; *) sleep 4; echo done ;; esac"
    with Job(cluster, "RINGD_MAX_RESTARTS=0 GRACE=1", "--ntasks-per-node=1", "sh", "-c", task) as job:
        assert job.end() == "COMPLETED" and "done" in job.output(), job.output()
    with Job(cluster, "RINGD_MAX_RESTARTS=0", "--ntasks-per-node=1", "false") as job:
        assert job.end() == "FAILED"


@pytest.mark.timeout(300 + 60 * KILLS)
def test_training_outlives_kills_and_a_cut_node(cluster):
    seed = int(os.environ.get("RINGD_TEST_SEED", "1"))
    chance, pauses, began = random.Random(seed), [], time.time()
    variables = f"RINGD_DEAD_AFTER={DEAD_AFTER}s RINGD_MIN_RANKS=2 RINGD_MAX_RESTARTS={KILLS + 10}"
    with Job(cluster, variables, "", sys.executable, Path(__file__).with_name("elastic_trainer.py")) as job:
        logs = Logs(job.folder)

        def lose(ranks, since):
            """Returns how long the others took to finish a step of their own."""
            others = [rank for rank in EVERYONE if rank not in ranks]
            return job.wait_for(f"a step without {ranks}", lambda: logs.step_of(others, since)) - since

        def gather():
            now = time.time()
            job.wait_for("a step of all ranks", lambda: logs.step_of(EVERYONE, now))

        def cut():
            # The first node, whose two ranks would be enough for --min-ranks.
            cluster.control("cut", "node01")
            try:
                pause = lose([0, 1], time.time())
                job.wait_for("the cut ranks' errors", lambda: job.output().count("exited with code 1; restart") >= 2)
            finally:
                cluster.control("heal", "node01")
            gather()
            return pause

        gather()
        kills, silent_pause = 0, None
        while kills < KILLS:
            victims = chance.sample(EVERYONE, min(chance.randint(1, 2), KILLS - kills))
            time.sleep(chance.random() / 4)
            since = time.time()
            # All hosts share their pids.
            cluster.on("head", "kill", "-KILL", *(logs.of(rank)[-1]["pid"] for rank in victims))
            pauses.append(lose(victims, since))
            gather()
            kills += len(victims)
            if silent_pause is None and kills >= KILLS / 2:
                silent_pause = cut()
        (job.folder / "stop").touch()
        assert job.end() == "COMPLETED", job.output()

    common_weights(job.folder, len(EVERYONE))
    assert job.output().count("(SIGKILL); restart") == KILLS, job.output()
    assert job.output().count("; restart") == KILLS + 2, job.output()
    steps = {}
    for entry in (entry for rank in EVERYONE for entry in logs.of(rank)):
        steps.setdefault(entry["step"], []).append(entry)
    assert sorted(steps) == list(range(len(steps)))
    for entries in steps.values():
        assert len({(entry["digest"], *entry["members"]) for entry in entries}) == 1, entries
        assert len({entry["rank"] for entry in entries}) == len(entries), entries
    first, last = (statistics.mean(entry["loss"] for entry in steps[step]) for step in (0, len(steps) - 1))
    assert last < first / 4
    print(
        f"\n{KILLS} kills and a cut in {time.time() - began:.0f} s, {len(steps)} steps, loss {first:.3f} to {last:.4f}. The survivors "
        f"finished a step of their own {statistics.median(pauses):.2f} s after a kill (median; worst {max(pauses):.2f} s), "
        f"and {silent_pause:.1f} s after the cut, with --dead-after {DEAD_AFTER}s."
    )
