"""Runs functions as ranks that are forked from one process, which has imported torch. What a rank prints is its output."""

import atexit
import datetime
import faulthandler
import gc
import importlib
import multiprocessing
import multiprocessing.connection
import os
import sys
import tempfile
import time
import traceback
from pathlib import Path

import pytest

from difference.harness import Outcome, require_same
from ranks import clean_environment, forks, free_port

# The time that the others get to end, once a process has crashed.
GRACE_SECONDS = 5
CRASHED = 70


def nodes_of(layout):
    """A layout such as "2+1" counts each node's ranks. Returns each rank's node."""
    return [f"node{node}" for node, count in enumerate(layout.split("+")) for _ in range(int(count))]


def run_forked(bodies, limit=90):
    """Runs (function, arguments, variables) triples at once, in a fresh folder."""
    with tempfile.TemporaryDirectory() as folder:
        stems = [Path(folder, f"process{index}") for index in range(len(bodies))]
        processes = [
            forks.Process(target=_main, args=(function, arguments, clean_environment(GLOO_SOCKET_IFNAME="lo", **variables), stem, limit))
            for (function, arguments, variables), stem in zip(bodies, stems, strict=True)
        ]
        try:
            for process in processes:
                process.start()
            _await(processes, limit + GRACE_SECONDS)
            codes = ["still running" if process.exitcode is None else process.exitcode for process in processes]
        finally:
            for process in processes:
                if process.is_alive():
                    process.kill()
                    process.join()
        outputs = {stem.name: stem.with_suffix(".out").read_text().splitlines() for stem in stems}
        return Outcome(codes, outputs, "".join(stem.with_suffix(".log").read_text() for stem in stems))


def _await(processes, limit):
    deadline = time.monotonic() + limit
    while (running := [process.sentinel for process in processes if process.is_alive()]) and time.monotonic() < deadline:
        multiprocessing.connection.wait(running, 1)
        if any(process.exitcode == CRASHED or (process.exitcode or 0) < 0 for process in processes):
            deadline = min(deadline, time.monotonic() + GRACE_SECONDS)


def _main(function, arguments, environment, stem, limit):
    import torch

    gc.freeze()  # or each collection would copy the pages of torch's objects
    os.environ.clear()
    os.environ.update(environment)
    os.chdir(stem.parent)
    for stream, suffix in (sys.stdout, ".out"), (sys.stderr, ".log"):
        os.dup2(os.open(stem.with_suffix(suffix), os.O_WRONLY | os.O_CREAT | os.O_APPEND), stream.fileno())
        stream.reconfigure(line_buffering=True)
    torch.set_num_threads(1)
    multiprocessing.set_start_method("fork", force=True)
    faulthandler.enable()
    faulthandler.dump_traceback_later(limit)
    try:
        function(*arguments)
    except Exception:
        traceback.print_exc()
        sys.exit(CRASHED)
    finally:
        # A script runs these as it ends, and a child of multiprocessing does not.
        atexit._run_exitfuncs()


def require_mode(group):
    """ringd must have the group if a mode is on, and only then."""
    from ringd._torch.lookup import handle_of

    is_on = "RINGD_REPLACE_BACKEND" in os.environ or "RINGD_WATCH" in os.environ
    assert (handle_of(group) is not None) == is_on, "ringd has left this group alone" if is_on else "ringd has this group, unasked"


def ranks_in(mode, layout, function, *arguments):
    """The bodies of a job that calls function(rank, size, *arguments), with the variables that torch's env:// reads."""
    nodes = nodes_of(layout)
    shared = {"WORLD_SIZE": str(len(nodes)), "MASTER_ADDR": "127.0.0.1", "MASTER_PORT": free_port(), **mode.variables()}
    return [
        (function, (rank, len(nodes), *arguments), {"RANK": str(rank), "RINGD_NODE_NAME": node, **shared})
        for rank, node in enumerate(nodes)
    ]


def in_all_modes(*layouts, backend="gloo", **options):
    """Makes a test of body(rank, size), inside a process group. The options are those of the harness."""

    def decorate(body):
        @pytest.mark.parametrize("layout", layouts)
        def test(layout):
            require_same(lambda mode: run_forked(ranks_in(mode, layout, _rank, body.__module__, body.__name__, backend)), **options)

        test.body = body
        return test

    return decorate


def _rank(rank, size, module, name, backend):
    import torch.distributed as dist

    body = getattr(importlib.import_module(module), name).body
    dist.init_process_group(backend, timeout=datetime.timedelta(seconds=60))
    require_mode(dist.group.WORLD)
    body(rank, size)
    dist.destroy_process_group()
