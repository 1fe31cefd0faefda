"""Runs generated programs in a rank, and has the names that they use."""

import contextlib
import linecache
import math
import sys
import threading
import time
import warnings
import zlib
from concurrent.futures import ThreadPoolExecutor
from datetime import timedelta
from pathlib import Path

import numpy as np
import torch
import torch.distributed as dist
import torch.distributed._functional_collectives as functional

from difference.forked import require_mode

SHORT, LONG = timedelta(seconds=0.05), timedelta(seconds=45)
# Data repeats after this prime, which is quicker than drawing all of it.
PERIOD = 1009
_thread = threading.local()


def run_programs(rank, size, programs):
    warnings.simplefilter("ignore")
    for program in programs:
        _thread.write = lambda line, seed=program.seed: print(f"seed {seed}, {line}")
        store = Path(f"store{program.seed}").absolute()
        dist.init_process_group(program.backend, init_method=f"file://{store}", rank=rank, world_size=size, timeout=LONG)
        check(dist.group.WORLD)
        names = globals() | {"world": dist.group.WORLD, "ReduceOp": dist.ReduceOp, "functional": functional, "np": np, "sys": sys}
        # For tracebacks that show the program's lines.
        file = f"seed {program.seed}"
        linecache.cache[file] = (0, None, program.source.splitlines(keepends=True), file)
        exec(compile(program.source, file, "exec"), names)
        names[f"rank{rank}"]()
        dist.destroy_process_group()


def check(group):
    # Gloo fails a rank that is still connecting when another closes. A barrier would leave no group unused.
    (store := group.get_group_store()).set(f"connected{group.rank()}", "")
    while not store.check([f"connected{rank}" for rank in range(group.size())]):
        time.sleep(0.001)
    if group.size() > 1:
        require_mode(group)
    show("group", dist.get_backend(group), group.rank(), dist.get_process_group_ranks(group))


def data(seed, shape, dtype, scale=1):
    """Whole numbers, so small that any order of a reduction gives the same result."""
    lowest = 0 if dtype == torch.bool or not dtype.is_signed else -3
    parts = torch.randint(lowest, 4, (2, PERIOD), generator=torch.Generator().manual_seed(seed)) * scale
    period = (parts[0] + 1j * parts[1] if dtype.is_complex else parts[0]).to(dtype)
    count = math.prod(shape)
    return period.repeat(count // PERIOD + 1)[:count].view(shape).clone()


def transposed(tensor):
    return tensor.transpose(0, -1).contiguous().transpose(0, -1)


def strided(tensor):
    return torch.stack([tensor, tensor], -1)[..., 0]


def offset(tensor):
    """A view that starts within its storage, and so is hardly aligned."""
    return tensor.new_empty(tensor.numel() + 1)[1:].view(tensor.shape).copy_(tensor)


def text_of(value):
    if isinstance(value, list):
        return f"[{', '.join(map(text_of, value))}]"
    if not isinstance(value, torch.Tensor):
        return repr(value)
    elements = value.to_dense().flatten()
    # Gloo's sum of bools leaves bytes other than 0 and 1.
    elements = elements.view(torch.uint8) != 0 if value.dtype == torch.bool else elements
    checksum = zlib.crc32(elements.clone(memory_format=torch.contiguous_format).view(torch.uint8).numpy()) if value.numel() else 0
    return f"{value.dtype} {value.layout} {tuple(value.shape)} {elements[:6].tolist()} #{checksum:08x}".replace("torch.", "")


def show(step, *values):
    _thread.write(f"step {step}: {', '.join(map(text_of, values))}")


@contextlib.contextmanager
def refused(step):
    """A program that is written for Gloo catches the class that Gloo raises."""
    try:
        yield
    except Exception as error:
        show(step, "RuntimeError" if isinstance(error, RuntimeError) else type(error).__name__)
    else:
        raise AssertionError(f"step {step} has raised nothing")


def poll(work):
    while not work.is_completed():
        time.sleep(0.001)
    work.wait()


def outlast_short():
    time.sleep(2 * SHORT.total_seconds())


def in_threads(*functions):
    def lines_of(function):
        _thread.write = (lines := []).append
        function()
        return lines

    pool = ThreadPoolExecutor(len(functions))
    for lines in pool.map(lines_of, functions):
        for line in lines:
            _thread.write(line)
    pool.shutdown()
