"""PyTorch's own distributed tests, from the installed torch, with ringd in the place of Gloo."""

import datetime
import json
import multiprocessing
import os
import sys
import time
import traceback
import unittest
from types import SimpleNamespace

import pytest

from ranks import clean_environment, run_processes

SIZE = 4
TIMEOUT = datetime.timedelta(seconds=30)

EXCLUDED = {
    "test_ddp_logging_data_cpu": "torch's ProcessGroup calls every backend of a plugin 'custom'",
    "test_monitored_barrier_gloo": "it wants the words of Gloo's error",
    "test_monitored_barrier_gloo_subgroup": "it wants the words of Gloo's error",
    "test_monitored_barrier_gloo_rank_0_timeout": "it calls a method that only Gloo's backend class has",
}
# These build their model only if the suite's BACKEND says "gloo". They still run on a ringd group.
WANTS_THE_NAME = "test_accumulate_gradients_no_sync"


def run_rank(suite, rank, folder, backend):
    import torch.distributed as dist

    class Case(suite.TestDistBackend, suite.DistributedTest._DistTestBase):
        pass

    skip_codes, outcomes = {skip.exit_code for skip in suite.TEST_SKIPS.values()}, {}
    for name in unittest.TestLoader().getTestCaseNames(Case):
        if (name in EXCLUDED and backend != "gloo") or getattr(getattr(Case, name), "__unittest_skip__", False):
            continue
        case = Case(name)
        case.rank, case.file_name = rank, str(folder / name)
        suite.BACKEND = "gloo" if name.startswith(WANTS_THE_NAME) else backend
        if not dist.is_initialized():
            dist.init_process_group(backend, init_method=f"{case.init_method}.first", world_size=SIZE, rank=rank, timeout=TIMEOUT)
        try:
            getattr(suite.DistributedTest._DistTestBase, name)(case)
            outcomes[name] = "passed"
        except unittest.SkipTest:
            outcomes[name] = "skipped"
        except BaseException as error:
            outcomes[name] = "skipped" if isinstance(error, SystemExit) and error.code in skip_codes else traceback.format_exc()
        if outcomes[name] != "skipped":
            suite.Barrier.sync(wait_for=SIZE, timeout=TIMEOUT.seconds)
            if dist.is_initialized():
                dist.destroy_process_group()
        (folder / f"rank{rank}.json").write_text(json.dumps(outcomes))


def run_suite(folder, backend):
    import faulthandler

    faulthandler.cancel_dump_traceback_later()
    for name in ("barrier", "test_dir", "init_dir"):
        (folder / name).mkdir()
    os.environ.update(BACKEND="gloo", WORLD_SIZE=str(SIZE), TEMP_DIR=str(folder), MASTER_ADDR="127.0.0.1", GLOO_SOCKET_IFNAME="lo")
    sys.argv[1:] = []
    # Its decorators choose Gloo's tests on import; its bodies read the name later.
    from torch.testing._internal.distributed import distributed_test as suite

    os.environ["BACKEND"] = backend
    # Its barriers poll a file every 0.1 s, which would be most of the run.
    suite.time = SimpleNamespace(time=time.time, sleep=lambda seconds: time.sleep(0.005 if seconds == 0.1 else seconds))
    forks = multiprocessing.get_context("fork")
    ranks = [forks.Process(target=run_rank, args=(suite, rank, folder, backend), daemon=True) for rank in range(SIZE)]
    for rank in ranks:
        rank.start()
    for rank in ranks:
        rank.join(240 if rank is ranks[0] else 5)
    assert [rank.exitcode for rank in ranks] == [0] * SIZE


def passes(folder, backend):
    """Returns the names of the tests that passed on all ranks, and the tracebacks of those that failed."""
    folder.mkdir()
    run_processes([(run_suite, (folder, backend), clean_environment(KINETO_LOG_LEVEL="6"))], limit=280)
    ranks = [json.loads((folder / f"rank{rank}.json").read_text()) for rank in range(SIZE)]
    failures = {name: outcome for outcomes in ranks for name, outcome in outcomes.items() if outcome not in ("passed", "skipped")}
    return {name for name in ranks[0] if all(outcomes.get(name) == "passed" for outcomes in ranks)}, failures


@pytest.mark.timeout(600)
def test_ringd_passes_what_gloo_passes(tmp_path):
    (gloos, _), (ours, failures) = (passes(tmp_path / backend, backend) for backend in ("gloo", "ringd"))
    print(f"\nGloo passes {len(gloos)} tests, and ringd {len(ours & gloos)} of those")
    assert len(gloos) > 50, "the suite has hardly run"
    assert gloos - ours <= set(EXCLUDED), "\n".join(f"{name}: {failures.get(name, 'skipped')}" for name in gloos - ours)
