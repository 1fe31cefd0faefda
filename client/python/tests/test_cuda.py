"""torch cannot run on the test driver, so these tests give it CPU tensors that lie in the driver's memory."""

import contextlib
import ctypes
import gc
import os
import shutil
import signal
import subprocess
import threading
import time
import weakref
from unittest import mock

import pytest
import torch
import torch.distributed as dist
from torch import nn
from torch.nn.parallel import DistributedDataParallel as DDP

import ringd
from cluster import missing
from ranks import ROOT, on_ranks
from ringd._torch.carry import cuda, devices, interrupts
from ringd._torch.lookup import backend_of

ENVIRONMENT = {"CUDA_VISIBLE_DEVICES": "0,1,2,3", "RINGD_GPU_PATH": "peer"}
COUNT = 100_000


@pytest.fixture(scope="module", name="driver_folder")
def _driver_folder():
    with_header = shutil.which("g++") and subprocess.run([ROOT / "scripts/cuda-header"], capture_output=True).returncode == 0
    if not with_header:
        missing("g++ and a CUDA 12 header")
    ENVIRONMENT["TEST_DRIVER"] = subprocess.check_output(["go", "run", "./internal/gpu/testdriver/path"], cwd=ROOT, text=True).strip()


def with_driver(*layouts):
    return lambda body: pytest.mark.usefixtures("driver_folder")(on_ranks(*layouts, environment=ENVIRONMENT)(body))


class GPU:
    def __init__(self, rank):
        self.driver = ctypes.CDLL(os.path.join(os.environ["TEST_DRIVER"], "libcuda.so.1"))
        self.rank, self.stream = rank, ctypes.c_void_p()

    def call(self, name, *arguments):
        assert getattr(self.driver, name)(*arguments) == 0, name

    def start(self):
        context = ctypes.c_void_p()
        self.call("cuInit", 0)
        self.call("cuDevicePrimaryCtxRetain", ctypes.byref(context), self.rank)
        self.call("cuCtxSetCurrent", context)
        self.call("cuStreamCreate", ctypes.byref(self.stream), 1)
        devices.stream_for = lambda _: self.stream.value
        return self

    def late_tensor(self, value):
        """Bytes that the stream sets only after a while."""
        address = ctypes.c_void_p()
        self.call("cuMemAlloc_v2", ctypes.byref(address), ctypes.c_size_t(4 * COUNT))
        self.call("cuLaunchHostFunc", self.stream, ctypes.CDLL(None).usleep, ctypes.c_void_p(50_000))
        self.call("cuMemsetD8Async", address, value, ctypes.c_size_t(4 * COUNT), self.stream)
        return torch.frombuffer((ctypes.c_char * (4 * COUNT)).from_address(address.value), dtype=torch.uint8)

    def values(self, tensor):
        host = torch.empty_like(tensor)
        self.call("cuMemcpyDtoH_v2", ctypes.c_void_p(host.data_ptr()), ctypes.c_void_p(tensor.data_ptr()), ctypes.c_size_t(len(host)))
        return host.unique().tolist()


@with_driver("2+1")
def test_calls_follow_the_stream(rank, size):
    gpu = GPU(rank)
    dist.barrier()
    dist.all_reduce(torch.ones(COUNT))
    assert gpu.driver.testcudaCount(b"inits") == 0
    gpu.start()
    dist.all_reduce(data := gpu.late_tensor(rank + 1))
    assert gpu.values(data) == [6]
    [result] = dist.all_reduce(gpu.late_tensor(rank + 2), async_op=True).get_future().wait()
    assert gpu.values(result) == [9]
    data = gpu.late_tensor(rank)
    sent = dist.isend(gpu.late_tensor(10 + rank), (rank + 1) % size)
    dist.recv(data, (rank - 1) % size)
    sent.wait()
    assert gpu.values(data) == [10 + (rank - 1) % size]
    assert (gpu.driver.testcudaCount(b"launches") > 0) == (rank < 2)
    assert gpu.driver.testcudaCount(b"contexts") == 1


@with_driver("2")
def test_a_dropped_tensor_lives_until_its_call_ends(rank, size):
    gpu = GPU(rank).start()
    dist.all_reduce(gpu.late_tensor(0))
    gpu.driver.testcudaFreeze(1)
    alive = weakref.ref(data := gpu.late_tensor(1))
    dist.all_reduce(data, async_op=True)
    del data
    gc.collect()
    assert alive() is not None
    gpu.driver.testcudaFreeze(0)
    dist.all_reduce(gpu.late_tensor(0))
    backend_of(dist.group.WORLD)._handle.reap()
    assert alive() is None


@with_driver("2")
def test_errors(rank, size):
    gpu = GPU(rank).start()
    with pytest.raises(ValueError, match="not GPU memory"):
        dist.all_reduce(torch.ones(4))
    if rank == 1:
        gpu.driver.testcudaFail(b"cuStreamCreateWithPriority", 0, 2)
    with pytest.raises(ringd.Fault, match=r"rank 1 .* GPU 1 \(Test GPU, .*CUDA_ERROR_OUT_OF_MEMORY") as caught:
        dist.all_reduce(gpu.late_tensor(0))
    assert caught.value.cause == "device"


def test_last_copies_end_on_a_side_stream_of_the_tensors_gpu():
    events = []

    @contextlib.contextmanager
    def block(name):
        events.append(name)
        yield
        events.append("end of " + name)

    side = mock.Mock(synchronize=lambda: events.append("wait"))
    fakes = {"device": lambda device: block(str(device)), "stream": lambda stream: block("side" if stream is side else "other")}
    with mock.patch.multiple(torch.cuda, **fakes), mock.patch.object(cuda, "_side_stream", lambda _: side):
        cuda.finish(torch.device("cuda:1"), lambda: events.append("copy"))
    assert events == ["cuda:1", "side", "copy", "wait", "end of side", "end of cuda:1"]


@on_ranks("2")
def test_copies_and_callbacks_run_on_the_tensors_gpu(rank, size):
    """The backend is told that these tensors are on a GPU, and the library is not."""
    handle, selected, seen = backend_of(dist.group.WORLD)._handle, threading.local(), []
    begin = handle.begin

    @contextlib.contextmanager
    def select(_):
        selected.now = True
        yield
        selected.now = False

    devices.stream_for, cuda.selected = lambda _: 0, select
    handle.begin = lambda *arguments, stream, **named: begin(*arguments, **named)
    cuda.finish = lambda _, copy_out: (seen.append("finish"), copy_out())
    backend_of(dist.group.WORLD)._completer.in_order((gate := threading.Event()).wait)
    if rank == 1:
        dist.FileStore(os.environ["SCRATCH"] + "/go").get("go")
    work = dist.all_reduce(strided := torch.ones(2, 3).T, async_op=True)
    future = work.get_future().then(lambda _: selected.now)
    dist.FileStore(os.environ["SCRATCH"] + "/go").set("go", "")
    gate.set()
    assert future.wait() or rank == 1
    assert seen == ["finish"] and (strided == 2).all()


def ringd_calls(body):
    handle = backend_of(dist.group.WORLD)._handle
    with (
        mock.patch.object(handle, "_waiting", mock.MagicMock(__getitem__=mock.Mock(side_effect=handle._waiting.get))) as blocking,
        mock.patch.object(handle, "begin", wraps=handle.begin) as begin,
    ):
        body()
    return blocking.__getitem__.call_count + begin.call_count


def use_cpu_tensors(rank, size):
    dist.all_reduce(data := torch.ones(4))
    dist.all_gather(pieces := [torch.empty(4) for _ in range(size)], data + rank)
    dist.all_to_all_single(swapped := torch.empty(size), torch.full((size,), float(rank)))
    (dist.send if rank else dist.recv)(data := torch.tensor(7 * rank), 1 - rank)
    assert (pieces[1].tolist(), swapped.tolist(), data.item()) == ([3] * 4, [0, 1], 7)
    (model := DDP(nn.Linear(1, 1, bias=False)))(torch.tensor([2.0 * rank])).backward()
    assert model.module.weight.grad.item() == 1


@on_ranks("2", backend="cpu:gloo,cuda:ringd")
def test_another_backend_gets_its_devices_tensors(rank, size):
    assert ringd_calls(lambda: use_cpu_tensors(rank, size)) == 0
    dist.all_reduce(data := torch.ones(1), group=(group := dist.new_group([0, 1])))
    assert data == 2 and isinstance(group._get_backend(torch.device("cpu")), dist.ProcessGroupGloo)


@on_ranks("2", backend="cpu:ringd,cuda:gloo")
def test_ringd_keeps_its_own_devices_tensors(rank, size):
    assert ringd_calls(lambda: use_cpu_tensors(rank, size)) >= 5
    assert isinstance(dist.group.WORLD._get_backend(torch.device("cuda")), dist.ProcessGroupGloo)


@on_ranks("1")
def test_nccl_is_made_for_cuda_tensors(rank, size):
    if dist.is_nccl_available():
        with pytest.raises((ValueError, RuntimeError), match=r"GPUs|CUDA device"):
            dist.new_group(backend="cpu:ringd,cuda:nccl")
    with pytest.raises((ValueError, RuntimeError), match=r"not with 'mpi'|MPI built in"):
        dist.new_group(backend="cpu:ringd,cuda:mpi")


@on_ranks("2")
def test_ctrl_c_reaches_a_wait_on_autograds_thread(rank, size):
    if rank == 1:
        time.sleep(1)
        with pytest.raises(ringd.Fault, match=r"rank 0 .* canceled"):
            dist.recv(torch.ones(1), 0)
        return
    interrupts.listen()
    request = backend_of(dist.group.WORLD)._handle.start("barrier")
    (autograd := threading.Thread(target=interrupts.wait, args=([request],))).start()
    with pytest.raises(KeyboardInterrupt):
        time.sleep(0.3)
        signal.raise_signal(signal.SIGINT)
    autograd.join()
