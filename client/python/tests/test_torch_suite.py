"""PyTorch's own distributed tests, from the installed torch: each must end as it does on plain Gloo."""

import contextlib
import datetime
import os
import sys
import time
import traceback
import unittest
import warnings
from pathlib import Path
from types import SimpleNamespace

import pytest

from difference.forked import require_mode, run_forked
from difference.harness import REPLACED, require_same

SIZE = 4
TIMEOUT = datetime.timedelta(seconds=30)
OTHER_WORDS = "ringd names the late ranks in its own words"
NOT_WHEN_REPLACED = {
    "test_ddp_logging_data_cpu": "DDP's C++ would take a backend that told it the name gloo for an object of Gloo's class",
    "test_monitored_barrier_gloo": OTHER_WORDS,
    "test_monitored_barrier_gloo_subgroup": OTHER_WORDS,
    "test_monitored_barrier_gloo_rank_0_timeout": OTHER_WORDS,
}


def import_suite(folder):
    for name in ("barrier", "test_dir", "init_dir"):
        (folder / name).mkdir(exist_ok=True)
    os.environ.update(BACKEND="gloo", WORLD_SIZE=str(SIZE), TEMP_DIR=str(folder), MASTER_ADDR="127.0.0.1")
    sys.argv[1:] = []
    from torch.testing._internal.distributed import distributed_test as suite

    # Its barriers poll a file every 0.1 s, which would be most of the run.
    suite.time = SimpleNamespace(time=time.time, sleep=lambda seconds: time.sleep(0.005 if seconds == 0.1 else seconds))
    if "RINGD_REPLACE_BACKEND" in os.environ:
        # A profile shows torch's own events, and none that claim to be Gloo's.
        suite.PROFILING_SUPPORTED_BACKENDS = suite.SEND_RECV_PROFILING_SUPPORTED_BACKENDS = []
    return suite


def outcome_of(suite, case, name):
    try:
        getattr(suite.DistributedTest._DistTestBase, name)(case)
    except unittest.SkipTest:
        return "skipped"
    except BaseException as error:
        if isinstance(error, SystemExit) and error.code in {skip.exit_code for skip in suite.TEST_SKIPS.values()}:
            return "skipped"
        traceback.print_exc()
        return f"failed with {error!r}"
    return "passed"


def run_rank(rank):
    import torch.distributed as dist

    suite = import_suite(folder := Path.cwd())
    warnings.simplefilter("ignore")

    class Case(suite.TestDistBackend, suite.DistributedTest._DistTestBase):
        pass

    passed = 0
    for name in unittest.TestLoader().getTestCaseNames(Case):
        if getattr(getattr(Case, name), "__unittest_skip__", False):
            continue
        if name in NOT_WHEN_REPLACED and "RINGD_REPLACE_BACKEND" in os.environ:
            continue
        case = Case(name)
        case.rank, case.file_name = rank, str(folder / name)
        if not dist.is_initialized():
            dist.init_process_group("gloo", init_method=f"{case.init_method}.first", world_size=SIZE, rank=rank, timeout=TIMEOUT)
            require_mode(dist.group.WORLD)
        with contextlib.redirect_stdout(sys.stderr):
            outcome = outcome_of(suite, case, name)
        if name not in NOT_WHEN_REPLACED or outcome != "passed":
            print(name, outcome)
        passed += outcome == "passed"
        if outcome != "skipped":
            suite.Barrier.sync(wait_for=SIZE, timeout=TIMEOUT.seconds)
            if dist.is_initialized():
                dist.destroy_process_group()
    assert passed > 50, "the suite has hardly run"
    if dist.is_initialized():
        dist.destroy_process_group()


@pytest.mark.timeout(900)
def test_each_test_ends_as_on_gloo():
    def run(mode):
        variables = {"KINETO_LOG_LEVEL": "6", "TORCH_CPP_LOG_LEVEL": "ERROR", **mode.variables()}
        if mode is not REPLACED:
            # Some of its tests destroy a group unused, which fails a rank that Gloo is still connecting.
            variables["TORCH_DIST_INIT_BARRIER"] = "1"
        return run_forked([(run_rank, (rank,), variables) for rank in range(SIZE)], limit=280)

    # Some of its tests let a rank be late on purpose.
    require_same(run, healthy=False)
