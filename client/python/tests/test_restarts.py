"""What --spares does for Python programs: their saves, their exceptions and their files."""

import subprocess
import sys
import time

import pytest
import torch

from difference.commands import STOCK
from ranks import ROOT, clean_environment
from test_elastic_slurm import Job


def run(folder, flags, *command):
    ringd = [ROOT / "bin/ringd", "run", "-n", "3", "--nodes", "3", "--spares", "1", *flags.split(), "--"]
    return subprocess.run([*ringd, *command], cwd=folder, env=clean_environment(), capture_output=True, text=True, timeout=280)


def long(*values):
    return pytest.param(*values, marks=pytest.mark.long)


@pytest.mark.parametrize(
    ("save", "mode", "last_file"),
    [
        ("async_save", "--replace-backend", ".metadata"),
        long("async_save", "--watch", ".metadata"),
        long("async_save process", "--replace-backend", ".metadata"),
        long("hf", "--replace-backend", "checkpoint-2/trainer_state.json"),
        long("hf", "", "checkpoint-2/trainer_state.json"),
        long("lightning", "--watch", "last.ckpt"),
        long("deepspeed", "--replace-backend", "first/mp_rank_00_model_states.pt"),
    ],
)
def test_a_frameworks_save_is_finished(tmp_path, save, mode, last_file):
    ended = run(tmp_path, f"{mode} --max-restarts 0", sys.executable, STOCK / "slow_saves.py", *save.split())
    assert "rank 1 (local1) was killed by signal 9 (SIGKILL); no restart is left" in ended.stderr, ended.stderr
    path = tmp_path / "saved" / last_file
    assert path.exists() and path.stat().st_size > 0, ended.stderr
    if path.suffix in (".ckpt", ".pt"):
        torch.load(path, weights_only=False)


TYPO = """import torch, torch.distributed as dist
class Rows(torch.utils.data.Dataset):
    def __len__(self): return 20
    def __getitem__(self, index):
        return {}["label"] if index == 5 and dist.get_rank() == 1 else torch.ones(1)
dist.init_process_group("gloo")
for step, row in enumerate(torch.utils.data.DataLoader(Rows(), num_workers=1, multiprocessing_context="fork")):
    dist.all_reduce(row)
"""


@pytest.mark.parametrize("mode", ["", long("--watch"), long("--replace-backend")])
def test_a_typo_ends_the_job_and_blames_no_node(tmp_path, mode):
    (tmp_path / "train.py").write_text(TYPO)
    ended = run(tmp_path, mode, sys.executable, "train.py")
    want = f"ringd: rank 1 (local2) raised KeyError at {tmp_path}/train.py:5 (step=4): 'label'; it has failed in the same place"
    assert ended.returncode == 1 and ended.stderr.count('msg="restart ') == 2, ended.stderr
    assert want in ended.stderr and "--exclude" not in ended.stderr, ended.stderr


def test_an_exception_at_a_later_step_each_time_is_restarted(tmp_path):
    program = """import os, sys, ringd
sys.excepthook = sys.__excepthook__
step = int(os.environ["RINGD_RESTART_COUNT"])
assert step == 4 or os.environ["RANK"] == "0", "flaky\\x1b[2J"
"""
    ended = run(tmp_path, "", sys.executable, "-c", program)
    assert (
        ended.returncode == 0 and "restart 4 of 10: rank 1 (local2) raised AssertionError at <string>:4 (step=3): flaky?[2J" in ended.stderr
    )


@pytest.mark.long
@pytest.mark.parametrize("mode", ["", "--replace-backend"])
def test_a_node_whose_rank_never_makes_its_group_is_replaced(tmp_path, mode):
    program = """import datetime, os, time, torch.distributed as dist
if os.environ["RINGD_NODE_NAME"] == "local1": time.sleep(600)
dist.init_process_group("gloo", timeout=datetime.timedelta(seconds=10))
"""
    ended = run(tmp_path, f"{mode} --start-timeout 10s", sys.executable, "-c", program)
    assert ended.returncode == 0 and "restart 1 of 10: a rank on local1 never got as far as connecting" in ended.stderr, ended.stderr


def test_a_helpers_exception_is_not_the_ranks(tmp_path):
    program = "import subprocess, sys; subprocess.run([sys.executable, '-c', 'import ringd, absent']); sys.exit(99)"
    ended = run(tmp_path, "", sys.executable, "-c", program)
    assert ended.returncode == 99 and 'msg="restart' not in ended.stderr, ended.stderr


def test_a_hang_shows_the_ranks_stacks(tmp_path):
    program = """import os, time, numpy, ringd
def load(): time.sleep(600)
with ringd.connect() as comm:
    comm.all_reduce(numpy.ones(1))
    if os.environ["RINGD_RESTART_COUNT"] == "0": load()
"""
    ended = run(tmp_path, "--hang-after 1s", sys.executable, "-c", program)
    assert ended.returncode == 0 and "ranks 0-1 (local0, local1) are in no call, at <string>:2 in load, from <string>:5" in ended.stderr, (
        ended.stderr
    )


def test_a_spare_reads_the_programs_files(tmp_path):
    # Reading a file moves its time of access, if that is older than its last change.
    (tmp_path / "model.py").touch()
    program = """import os, time, torch, model
os.utime("model.py", (0, time.time()))
torch.optim.SGD([torch.ones(1)]).step()
while os.stat("model.py").st_atime == 0: time.sleep(0.05)
"""
    ended = run(tmp_path, "-n 2 --nodes 2 --max-restarts 0", "timeout", "90", sys.executable, "-c", program)
    assert ended.returncode == 0, ended.stderr


def warn_and_requeue(cluster, job_id, folder, *scancel):
    """Warns a job once it trains, and spares it Slurm's pause before its second run."""

    def until(condition):
        deadline = time.monotonic() + 120
        while not condition():
            assert time.monotonic() < deadline, [
                path.read_text() for path in folder.glob("**/*") if path.suffix in ("", ".err") and path.is_file()
            ]
            time.sleep(0.2)

    def state():
        return cluster.on("head", "squeue", "-h", "-tall", "-j", job_id, "-o%T").strip()

    until((folder / "training").exists)
    cluster.on("head", "scancel", *scancel, job_id)
    until(lambda: state() == "PENDING")
    cluster.on("head", "scontrol", "update", f"jobid={job_id}", "starttime=now")
    until(lambda: state() not in ("PENDING", "RUNNING", "COMPLETING"))
    return state()


LIGHTNING = """import os, time, lightning, torch
class Model(lightning.LightningModule):
    def __init__(self):
        super().__init__()
        self.layer = torch.nn.Linear(1, 1)
    def on_train_start(self): print(f"run {os.environ.get('SLURM_RESTART_COUNT', 0)} resumes: {self.global_step > 0}", flush=True)
    def training_step(self, batch):
        if self.global_step == 3:  # its handler makes a barrier, so both ranks must be between the same calls
            self.trainer.strategy.barrier()
            open("training", "w").close()
            time.sleep(20)
        self.trainer.should_stop = "SLURM_RESTART_COUNT" in os.environ
        return self.layer(batch).sum()
    def configure_optimizers(self): return torch.optim.SGD(self.parameters(), 0.1)
trainer = lightning.Trainer(strategy="ddp", num_nodes=2, devices=1, max_epochs=-1, logger=False, enable_progress_bar=False)
trainer.fit(Model(), torch.utils.data.DataLoader(torch.ones(8, 1)))
"""


@pytest.mark.long
def test_lightning_requeues_its_job(cluster):
    with Job(cluster, "", "", sys.executable, "-c", LIGHTNING, script=ROOT / "examples/spares/train.sbatch") as job:
        assert warn_and_requeue(cluster, job.id, job.folder, "--batch", "--signal=USR1") == "COMPLETED", job.output()
        assert job.output().count("run 1 resumes: True") == 2 and 'msg="restart' not in job.output(), job.output()


SUBMITIT = """import os, sys, time, submitit
class Training(submitit.helpers.Checkpointable):
    steps = 0
    def __call__(self):
        with open("starts", "a") as starts: print(self.steps > 0, file=starts)
        while "SLURM_RESTART_COUNT" not in os.environ:
            self.steps += 1
            if self.steps == 20: open("training", "w").close()
            time.sleep(0.1)
executor = submitit.SlurmExecutor("logs", python=f"ringd run --spares 0 -- {sys.executable}")
executor.update_parameters(nodes=2, ntasks_per_node=1, time=5)
print(executor.submit(Training()).job_id)
"""


@pytest.mark.long
def test_submitit_requeues_its_job(cluster):
    folder = cluster.folder()
    job_id = cluster.on("head", sys.executable, "-c", SUBMITIT, cwd=folder).strip()
    assert warn_and_requeue(cluster, job_id, folder, "--signal=USR2") == "COMPLETED"
    assert (folder / "starts").read_text().split() == ["False", "False", "True", "True"]


@pytest.mark.long
def test_a_batch_script_requeues_its_job(cluster):
    script = cluster.folder() / "requeue.sbatch"
    script.write_text('#!/bin/sh\nringd run --spares 1 -- "$@"\n[ $? != 99 ] || scontrol requeue $SLURM_JOB_ID\n')
    rank = 'echo run; [ -n "$SLURM_RESTART_COUNT" ] && exit; trap "exit 99" USR1; (sleep 1; touch training); sleep 600 & wait'
    with Job(cluster, "", "-N3 --open-mode=append", "sh", "-c", rank, script=script) as job:
        assert warn_and_requeue(cluster, job.id, job.folder, "--signal=USR1") == "COMPLETED", job.output()
        assert job.output().splitlines().count("run") == 4, job.output()
