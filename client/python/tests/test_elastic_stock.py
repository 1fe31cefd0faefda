"""Stock wrappers count on the size at launch. In an elastic group they must stop, not scale the gradients."""

import re
from pathlib import Path

import pytest

TRAINER = Path(__file__).with_name("stock_elastic_trainer.py")


def lose_a_rank(cluster, kind, ranks, flags=""):
    """Returns the gradients of all steps that were taken, and the log."""
    line = f"srun -N{ranks} --ntasks-per-node=1 -K0 ringd run --replace-backend --min-ranks {ranks - 1} {flags} -- python {TRAINER} {kind}"
    log = cluster.on("head", "sh", "-c", f"{line} 2>&1; echo exit code $?", cwd=cluster.folder())
    return [float(found) for found in re.findall(r"gradient ([\d.]+)", log)], log


@pytest.mark.parametrize(("kind", "ranks"), [("ddp", 3), ("fsdp", 2), ("trainer", 2), pytest.param("lightning", 2, marks=pytest.mark.long)])
def test_a_loss_raises_a_fault_that_names_the_remedy(cluster, kind, ranks):
    gradients, log = lose_a_rank(cluster, kind, ranks)
    assert gradients == pytest.approx([1] * 3 * ranks), log
    assert len(re.findall(rf"Fault: .*rank {ranks - 1}.* use ringd.elastic.DistributedDataParallel", log)) == ranks - 1, log
    assert "exit code 0" not in log


def test_a_newcomer_does_not_hold_the_allocation(cluster):
    gradients, log = lose_a_rank(cluster, "ddp", 3, "--max-restarts 1")
    assert len(gradients) >= 9 and gradients == pytest.approx([1] * len(gradients)), log
    assert "exit code" in log
