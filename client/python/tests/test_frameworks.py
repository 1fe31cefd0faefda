"""Stock jobs on the test cluster, plain, replaced and watched: with the lines of the manual, and with the frameworks' own launchers."""

import re

import pytest

from difference.commands import STOCK, require_same_on, watched_on_request
from difference.harness import NAMED
from ranks import ROOT

pytestmark = pytest.mark.timeout(700)

# With more than two ranks, the order of a sum matters.
TOLERANCE = 1e-4
# Each script, and its tolerance. Some frameworks print times, so their stdout joins the log.
SCRIPTS = {
    "Hugging Face Trainer": ("hf_trainer.py >&2", TOLERANCE),
    "accelerate": ("accelerate_loop.py", 0),
    "Lightning": ("lightning_ddp.py", 0),
    "DeepSpeed": ("deepspeed_zero.py >&2", 0),
    "FSDP2": ("fsdp2_parallel.py", 0),
    "DDP": ("compiled_ddp.py", 0),
}
TORCHRUN = "torchrun --standalone --nproc-per-node 2"


def line_in_manual(framework):
    return re.search(rf"^\| {framework}\b.*?\| `(.*? python train.py)` \|", (ROOT / "docs/pytorch.md").read_text(), re.MULTILINE)[1]


@pytest.mark.parametrize("framework", ["Hugging Face Trainer", "Lightning"])
def test_a_line_of_the_manual(cluster, framework):
    run_line_in_manual(cluster, framework)


@watched_on_request
@pytest.mark.parametrize("framework", ["accelerate", "DeepSpeed", "FSDP2", "DDP"])
def test_another_line_of_the_manual(cluster, framework, modes):
    run_line_in_manual(cluster, framework, modes=modes)


def run_line_in_manual(cluster, framework, **options):
    script, tolerance = SCRIPTS[framework]
    line = line_in_manual(framework)
    if "ringd run" in line:
        line = line.replace("ringd run --replace-backend --", "{ringd_run} {set_all}")
    else:
        assert line.startswith("RINGD_REPLACE_BACKEND=1 ")
        # Only Lightning reads Slurm's variables by itself.
        line = line.split(" ", 1)[1].replace(" python ", " python " if framework == "Lightning" else " {set_all} python ")
    require_same_on(cluster, line.replace("train.py", f"{STOCK}/{script}"), tolerance=tolerance, **options)


@pytest.mark.long
def test_accelerates_own_tests(cluster):
    require_same_on(cluster, "srun -N1 -n2 {set_all} python {stock}/accelerate_tests.py")


@watched_on_request
def test_submitit(cluster, modes):
    require_same_on(cluster, "python {stock}/submitit_job.py >&2", modes=modes)


@pytest.mark.long
def test_lightnings_own_launcher_on_two_nodes(cluster):
    srun = "MASTER_ADDR=node01 MASTER_PORT=29611 srun -w node01,node02 --ntasks-per-node=1"
    require_same_on(cluster, srun + " python {stock}/lightning_ddp.py own-launcher", tolerance=TOLERANCE)


OTHER_LINES = {
    "lightning-alone": "python {stock}/lightning_ddp.py own-launcher",
    "lightning-in-one-task": "srun -n1 python {stock}/lightning_ddp.py own-launcher",
    # On CPUs it starts its ranks with mpirun.
    "accelerate-launch": "echo localhost slots=2 >hosts; "
    "accelerate launch --cpu --num_processes 2 --mpirun_hostfile hosts {stock}/accelerate_loop.py",
    "deepspeed": "deepspeed --num_accelerators 2 {stock}/deepspeed_zero.py >&2",
    "trainer-under-torchrun": TORCHRUN + " {stock}/hf_trainer.py >&2",
    "accelerates-tests-under-torchrun": "ACCELERATE_USE_CPU=true " + TORCHRUN + " {stock}/accelerate_tests.py",
}


@pytest.mark.long
@pytest.mark.parametrize("name", OTHER_LINES)
def test_another_launcher(cluster, name):
    require_same_on(cluster, OTHER_LINES[name])


@pytest.mark.long
def test_a_trainer_sees_a_group_that_the_script_has_made(cluster):
    require_same_on(cluster, "srun -N3 {set_all} python {stock}/hf_trainer.py {mode} >&2", modes=[NAMED], tolerance=TOLERANCE)
