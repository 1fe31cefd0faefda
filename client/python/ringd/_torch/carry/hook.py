"""The DDP hook that keeps buckets in shared memory."""

import weakref

import torch
import torch.distributed as dist

from ringd._errors import Error
from ringd._handle import Handle
from ringd._torch import private
from ringd._torch.lookup import backend_of, default_group

# The addresses of the buckets that have been moved. An entry goes when DDP drops its bucket.
_moved: "weakref.WeakValueDictionary[int, object]" = weakref.WeakValueDictionary()


def _move_to_shared_memory(handle: Handle, tensor: torch.Tensor) -> None:
    """Moves the storage under a CPU tensor and all its views. It cannot be resized afterwards."""
    if not tensor.is_cpu or tensor.is_sparse:
        return
    storage = tensor.untyped_storage()
    if (swap := private.storage_swapper(storage)) is None:
        raise Error(f"torch {torch.__version__} cannot move a bucket into shared memory; upgrade it, or leave the hook out")
    if storage.data_ptr() in _moved or not storage.nbytes():
        return
    memory = handle.alloc(storage.nbytes())
    shared = torch.frombuffer(memory, dtype=torch.uint8).untyped_storage()
    shared.copy_(storage)
    _moved[shared.data_ptr()] = memory
    swap(shared)


def shared_memory_hook(group: dist.ProcessGroup | None, bucket: dist.GradBucket) -> torch.futures.Future[torch.Tensor]:
    """Averages gradients where the node's other ranks can read them in place, which saves a copy of each.

    Register it with ``model.register_comm_hook(None, ringd.shared_memory_hook)``; None is the default group.
    """
    chosen = default_group() if group is None else group
    if (backend := backend_of(chosen)) is None:
        raise TypeError("ringd.shared_memory_hook needs a process group of the ringd backend")
    gradients = bucket.buffer()
    _move_to_shared_memory(backend._handle, gradients)
    work = dist.all_reduce(gradients, dist.ReduceOp.AVG, chosen, async_op=True)
    return work.get_future().then(lambda future: future.value()[0])
