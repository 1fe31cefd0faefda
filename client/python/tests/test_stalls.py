"""A stall or a mismatch is traced to its line of Python. These tests need no torch, apart from the mesh."""

import contextlib
import json
import subprocess
import sys
import time
import uuid

import pytest

from ranks import ROOT, clean_environment, finish, ringd_run

HANGS = """
import ctypes, re, sys, threading, time, traceback, numpy, ringd
comm = ringd.connect()

class Données:
    def __iter__(self):
        yield from sorted([1], key=lambda _: ждать())

def ждать():
    print(*(f"{frame.filename}:{frame.lineno}:{frame.name}" for frame in traceback.extract_stack()), sep="|", flush=True); HANG

threading.Thread(target=threading.Event().wait, daemon=True).start()
if comm.rank == 1:
    for _ in Données(


    ):
        pass
comm.barrier()
"""

MESH = """
import time, torch, torch.distributed as dist
from torch.distributed.device_mesh import init_device_mesh
dist.init_process_group("ringd")
mesh = init_device_mesh("cpu", (2, 2), mesh_dim_names=("dp", "tp"))

def load_batch():
    if dist.get_rank() == 3:
        print("hanging", flush=True); time.sleep(1000)

load_batch()
for name in "tp", "dp":
    dist.all_reduce(torch.ones(9), group=mesh[name].get_group())
"""

MISMATCH = """
import sys, numpy, ringd
comm = ringd.connect()
call = comm.all_reduce if sys.argv[1] == "blocking" else comm.start_all_reduce
try:
    if comm.rank == 0:
        request = call(numpy.ones(3))
    else:
        request = call(numpy.ones(4))
    request.wait()
except ringd.Fault as fault:
    print(fault)
"""


@contextlib.contextmanager
def hung_job(script, *flags):
    """Gives the job's name and its first line of output."""
    name = uuid.uuid4().hex
    with subprocess.Popen([*ringd_run("--job", name, *flags), script], env=clean_environment(), stdout=subprocess.PIPE, text=True) as job:
        try:
            yield name, job.stdout.readline().strip()
        finally:
            job.terminate()


def ringd(*arguments):
    return finish(ROOT / "bin/ringd", *arguments).stdout


def await_culprits(name, ranks):
    deadline = time.monotonic() + 30
    while True:
        (job,) = json.loads(ringd("status", "--json", name))["jobs"]
        if [culprit["rank"] for culprit in job["culprits"]] == ranks and all(culprit["stack"] for culprit in job["culprits"]):
            return job
        assert time.monotonic() < deadline, job


@pytest.mark.parametrize(
    "hang",
    ["time.sleep(1000)", "ctypes.PyDLL(None).sleep(1000)", "any(iter(int, 1))"],
    ids=["asleep", "asleep with the GIL", "busy with the GIL"],
)
def test_the_stack_is_the_interpreters_own(hang, tmp_path):
    script = tmp_path / "🐍 \x1b[2J.py"
    script.write_text(HANGS.replace("HANG", hang))
    with hung_job(script, "-n", "2", "--nodes", "2") as (name, frames):
        (culprit,) = await_culprits(name, [1])["culprits"]
        text = ringd("status", name)
    wanted = ['File "{}", line {}, in {}'.format(*frame.replace("\x1b", "?").split(":")) for frame in frames.split("|")]
    assert (culprit["host"], culprit["stack"].splitlines()) == ("local1", wanted)
    assert text.splitlines()[1] == "culprit: rank 1 (local1) is in no call"
    assert wanted[-1] in text and "another thread: " in text and "\x1b" not in text


def test_a_mesh_blames_only_the_rank_that_hangs(tmp_path):
    (script := tmp_path / "mesh.py").write_text(MESH)
    with hung_job(script, "-n", "4", "--nodes", "2") as (name, _):
        job = await_culprits(name, [3])
        time.sleep(1)
        top = ringd("top", "--interval=200ms", name)
    assert job["daemon"]["host"] == "local0" and job["culprits"][0]["stack"].endswith('mesh.py", line 9, in load_batch')
    named = [(group["name"], [rank["rank"] for rank in group["ranks"]]) for group in job["groups"]]
    assert named == [(None, [0, 1, 2, 3]), ("dp", [0, 2]), ("dp", [1, 3]), ("tp", [0, 1]), ("tp", [2, 3])]
    assert top.splitlines()[2] == "culprit: rank 3 (local1) is in no call" and "mesh.py:9 in load_batch" in top


@pytest.mark.parametrize("nodes", ["1", "2"])
@pytest.mark.parametrize(
    ("how", "setting", "ending"),
    [
        ("blocking", "0", "rank 1 called from {0}:9; rank 0 called from {0}:7"),
        ("asynchronous", "1", "rank 1 called from {0}:9; rank 0 called from {0}:7"),
        ("asynchronous", "0", "rank 0 is now at {0}:10; RINGD_CALL_SITES=1 adds where an asynchronous call was made"),
    ],
)
def test_a_mismatch_names_each_sides_line(nodes, how, setting, ending, tmp_path):
    (script := tmp_path / "odd.py").write_text(MISMATCH)
    done = finish(*ringd_run("-n", "2", "--nodes", nodes), script, how, RINGD_CALL_SITES=setting)
    assert done.stdout.count(ending.format(script)) == 2, done.stdout + done.stderr


FREES = """
import resource, ringd
comm = ringd.connect()
size = lambda: int(open("/proc/self/statm").read().split()[0]) * resource.getpagesize()
sizes = []
for _ in range(60):
    comm.all_reduce(comm.shared_zeros(16 << 20)[:200_000])
    sizes.append(size())
assert sizes[-1] - sizes[5] < 300 << 20, sizes

lent = comm.shared_zeros(256 << 20)
if comm.rank == 1:
    resource.setrlimit(resource.RLIMIT_AS, (size() + (200 << 20), resource.RLIM_INFINITY))
try:
    comm.all_reduce(lent[:200_000])
except ringd.Fault as fault:
    print(fault.cause, fault)
"""


def test_freed_buffers_leave_every_address_space_and_a_full_one_is_named():
    done = finish(*ringd_run("-n", "3", "--node-name", "here"), "-c", FREES)
    assert done.stdout.count("exhausted rank 1 (here) has run out of address space (ulimit -v is") == 3, done.stdout + done.stderr


THREADS = """
import os, resource, time, numpy, ringd
comm = ringd.connect()
groups = [comm.subgroup([0, 1]) for _ in range(40)]
if comm.rank == 0:
    if os.getuid() == 0:
        os.setresuid(54321, 54321, 54321)  # root has no such limit
    resource.setrlimit(resource.RLIMIT_NPROC, (len(os.listdir("/proc/self/task")),) * 2)
else:
    time.sleep(0.5)
arrays = [numpy.ones(1 << 16) for _ in groups]
for request in [group.start_all_reduce(array) for group, array in zip(groups, arrays)]:
    request.wait()
print(sum(array[-1] for array in arrays))
"""


def test_a_rank_that_can_have_no_more_threads_does_without():
    done = finish(*ringd_run("-n", "2", "--node-name", "here"), "-c", THREADS)
    assert done.returncode == 0 and done.stdout.split() == ["80.0"] * 2, done.stdout + done.stderr


def test_too_little_address_space_for_the_library_is_an_error():
    done = finish("prlimit", "--as=900000000", sys.executable, "-c", "import ringd; ringd.unique_id()")
    assert done.returncode == 1 and "ulimit -v is 878906 KiB" in done.stderr.splitlines()[-1], done.stderr


IN_A_THREAD = """
import sys, threading, time, ringd

def train():
    comm = ringd.connect()
    if comm.rank == 1:
        print(sys._getframe().f_lineno, flush=True); time.sleep(1000)
    comm.barrier()

if sys.argv[0].endswith("late.py"):
    comm = ringd.connect()
    ringd.connect = lambda: comm
thread = threading.Thread(target=train)
thread.start()
thread.join()
"""


@pytest.mark.parametrize("name", ["early.py", "late.py"])
def test_a_further_threads_line_is_right(name, tmp_path):
    """A free-threaded interpreter gives that thread its own copy of the bytecode, whether it starts before or after connect."""
    (script := tmp_path / name).write_text(IN_A_THREAD)
    with hung_job(script, "-n", "2") as (job, line):
        await_culprits(job, [1])
        assert f'{name}", line {line}, in train' in ringd("status", job)
