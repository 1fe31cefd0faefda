"""Stock scripts on the test cluster, started with the lines of the manual, against the same scripts on Gloo."""

import json
import re
from pathlib import Path

import pytest

from ranks import ROOT

STOCK = Path(__file__).with_name("stock")
SCRIPTS = {
    "Hugging Face Trainer": "hf_trainer.py",
    "accelerate": "accelerate_loop.py",
    "Lightning": "lightning_ddp.py",
    "DeepSpeed": "deepspeed_zero.py",
    "FSDP2": "fsdp2_parallel.py",
    "DDP": "compiled_ddp.py",
}
REPLACE = re.compile(r"RINGD_REPLACE_BACKEND=1 |ringd run --replace-backend -- ")


def line_in_manual(framework):
    return re.search(rf"^\| {framework}\b.*?\| `(.*? python train.py)` \|", (ROOT / "docs/pytorch.md").read_text(), re.MULTILINE)[1]


def results_of(cluster, line, script):
    """Returns each rank's report, and the log."""
    folder = cluster.folder()
    log = cluster.on("head", "sh", "-c", line.replace("train.py", f"{STOCK}/{script} 2>&1"), cwd=folder)
    return [json.loads(path.read_text()) for path in sorted(folder.glob("result*.json"))], log


@pytest.fixture(scope="module")
def on_gloo(cluster):
    known = {}

    def results(framework):
        if framework not in known:
            # The wrapper only sets the variables that Gloo needs.
            line = "ACCELERATE_USE_CPU=true " + REPLACE.sub("", line_in_manual(framework)).replace("python", "ringd run -- python")
            # Gloo's threads sometimes abort a process that is already exiting.
            known[framework] = results_of(cluster, f"{line} || true", SCRIPTS[framework])[0]
        return known[framework]

    return results


def assert_alike(ours, gloos):
    assert len(ours) == len(gloos) > 1
    for own, gloo in zip(ours, gloos, strict=True):
        assert (own["backend"], gloo["backend"], own["size"]) == ("ringd", "gloo", len(ours))
        assert own["numbers"] == pytest.approx(gloo["numbers"], rel=1e-5, abs=1e-6)


@pytest.mark.parametrize("framework", SCRIPTS)
def test_an_unchanged_script_gives_gloos_numbers(cluster, on_gloo, framework):
    ours, log = results_of(cluster, line_in_manual(framework), SCRIPTS[framework])
    assert_alike(ours, on_gloo(framework))
    assert log.count("in place of") == 1 and "separate copies" not in log, log


def test_a_trainer_sees_a_group_that_the_script_has_made(cluster, on_gloo):
    ours, _ = results_of(cluster, "srun -N3 python train.py", "hf_trainer.py named")
    assert_alike(ours, on_gloo("Hugging Face Trainer"))
