"""Runs a function as the ranks of a job. They are forked from one process that has imported torch, which is slow."""

import contextlib
import datetime
import gc
import importlib
import multiprocessing
import multiprocessing.connection
import os
import re
import signal
import socket
import subprocess
import sys
import tempfile
import time
import traceback
from pathlib import Path

import pytest

ROOT = Path(__file__).resolve().parents[3]
LAUNCHER_PREFIXES = ("RINGD_", "SLURM_", "OMPI_", "PMI", "MASTER_", "TORCHELASTIC_", "RANK", "WORLD_SIZE", "LOCAL_")

forks = multiprocessing.get_context("forkserver")
forks.set_forkserver_preload(
    ["pytest", "numpy.testing", "torch._dynamo", *(f"torch.distributed.{name}" for name in ("checkpoint", "fsdp", "optim"))]
)


def clean_environment(**more):
    # Unbuffered, ranks would print into the middle of each other's lines.
    kept = {name: value for name, value in os.environ.items() if not name.startswith((*LAUNCHER_PREFIXES, "PYTHONUNBUFFERED"))}
    return {**kept, "RINGD_INTERFACE": "lo", "OMP_NUM_THREADS": "1", "CUDA_VISIBLE_DEVICES": "", **more}


def free_port():
    with socket.create_server(("127.0.0.1", 0)) as probe:
        return str(probe.getsockname()[1])


def run_processes(bodies, limit=70, killed=(), codes=None):
    """Runs (function, arguments, environment) triples at once, and fails with the tracebacks of those that raise.

    ``codes`` has the exit codes that each may end with, in place of 0.
    """
    with tempfile.TemporaryDirectory() as folder:
        reports = [Path(folder, str(rank)) for rank in range(len(bodies))]
        processes = [forks.Process(target=_main, args=(*body, report)) for body, report in zip(bodies, reports, strict=True)]
        try:
            for process in processes:
                process.start()
            deadline, running = time.monotonic() + limit, list(processes)
            while running and time.monotonic() < deadline:
                multiprocessing.connection.wait([process.sentinel for process in running], 1)
                running = [process for process in running if process.is_alive()]
                if any(report.exists() for report in reports):
                    deadline = min(deadline, time.monotonic() + 3)
        finally:
            for process in processes:
                if process.is_alive():
                    process.kill()
                    process.join()
        problems = [f"rank {rank}: {report.read_text()}" for rank, report in enumerate(reports) if report.exists()]
    ends = [process.exitcode for process in processes]
    if problems or running or any(end not in ([-signal.SIGKILL] if rank in killed else codes or [0]) for rank, end in enumerate(ends)):
        pytest.fail("\n".join([f"exit codes {ends}; {len(running)} did not end", *problems]), pytrace=False)


def _add_newer_names():
    """Lets the tests call an older torch by the names of the newest."""
    import torch.distributed as dist
    import torch.distributed._functional_collectives as functional

    for module, earlier in (dist, "all_gather_into_tensor"), (functional, "all_gather_tensor"):
        if not hasattr(module, "all_gather_single"):
            module.all_gather_single, module.reduce_scatter_single = getattr(module, earlier), module.reduce_scatter_tensor


def needs_torch(release):
    """Leaves a test out of the short set of older releases, which lack what it tries."""

    def decorate(test):
        import torch

        test.__test__ = torch.__version__ >= release
        return test

    return decorate


def _main(function, arguments, environment, report):
    import faulthandler

    import torch

    _add_newer_names()
    gc.freeze()  # or each collection would copy the pages of torch's objects
    os.environ.clear()
    os.environ.update(environment)
    signal.signal(signal.SIGINT, signal.default_int_handler)  # a shell ignores it in what it runs in the background
    torch.set_num_threads(1)
    # Loader workers would inherit the fork server's method, and import torch again.
    multiprocessing.set_start_method("fork", force=True)
    faulthandler.dump_traceback_later(65)
    try:
        function(*arguments)
    except BaseException:
        report.write_text(traceback.format_exc())
        raise SystemExit(1) from None
    finally:
        faulthandler.cancel_dump_traceback_later()


def on_ranks(*layouts, killed=(), timeout=60, environment=None, backend="ringd", codes=None, logs=(), never_logs=None):
    """Makes a test of body(rank, size), inside a process group. A layout such as "2+1" counts each node's ranks.

    With backend=None it is body(comm), and torch.distributed is not used. The job's standard error must match each
    pattern of ``logs``, and not ``never_logs``.
    """

    def decorate(body):
        @pytest.mark.parametrize("layout", layouts)
        def test(layout, tmp_path):
            nodes = [node for node, count in enumerate(layout.split("+")) for _ in range(int(count))]
            job = (len(nodes), tmp_path, timeout, backend)
            variables = [clean_environment(RINGD_NODE_NAME=f"node{node}", SCRATCH=str(tmp_path), **environment or {}) for node in nodes]
            (log := tmp_path / "stderr").touch()
            try:
                bodies = [(_rank, (body.__module__, body.__name__, rank, *job), own) for rank, own in enumerate(variables)]
                run_processes(bodies, killed=killed, codes=codes)
            finally:
                print(text := log.read_text(errors="replace"), file=sys.stderr)
            assert all(re.search(pattern, text) for pattern in logs), logs
            assert never_logs is None or not re.search(never_logs, text)

        test.body = body
        return test

    return decorate


def _rank(module, name, rank, size, folder, timeout, backend):
    import torch.distributed as dist

    import ringd

    os.dup2(os.open(folder / "stderr", os.O_WRONLY | os.O_APPEND), 2)
    body = getattr(importlib.import_module(module), name).body
    if backend is None:
        store = dist.FileStore(str(folder / "store"))
        if rank == 0:
            store.set("id", ringd.unique_id())
        with ringd.connect(rank=rank, size=size, unique_id=store.get("id").decode(), timeout=timeout) as comm:
            body(comm)
        return
    limit = datetime.timedelta(seconds=timeout)
    dist.init_process_group(backend, init_method=f"file://{folder}/store", rank=rank, world_size=size, timeout=limit)
    body(rank, size)
    if dist.is_initialized():
        with contextlib.suppress(ringd.Fault):  # a watched mismatch, which must show in the exit code all the same
            dist.destroy_process_group()


def own_daemons():
    """The pids of the daemons that this rank has started. They have its variables, but are no children of it."""
    marks, found = (b"SCRATCH", b"MASTER_PORT", b"RINGD_JOB", b"RINGD_NODE_NAME"), []
    own = {name + b"=" + os.environb[name] for name in marks if name in os.environb}
    assert own, "nothing tells this job's daemons from others"
    for process in Path("/proc").glob("[0-9]*"):
        with contextlib.suppress(OSError):
            if b"--spawned" in (process / "cmdline").read_bytes() and own <= set((process / "environ").read_bytes().split(b"\0")):
                found.append(int(process.name))
    return found


def finish(*command, limit=120, cwd=None, **variables):
    return subprocess.run(
        list(map(str, command)), env=clean_environment(**variables), cwd=cwd, capture_output=True, text=True, timeout=limit
    )


def run(*command, **options):
    """Runs a command that must succeed, and returns its output."""
    done = finish(*command, **options)
    assert done.returncode == 0, done.stdout + done.stderr
    return done.stdout


def ringd_run(*flags):
    """The start of a command that runs Python as ranks."""
    return [ROOT / "bin/ringd", "run", *flags, "--", sys.executable]
