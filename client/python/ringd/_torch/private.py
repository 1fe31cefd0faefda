"""The names that ringd needs and torch does not promise. Each is in all releases from 2.6 to 2.16, unless it says otherwise.

A method that ringd overrides has to be named where it is defined. Those are:

- in carry/collectives.py: _get_backend_name, _set_default_timeout, and _get_ and _set_sequence_number_for_group;
- in carry/work.py and carry/holder.py: _source_rank;
- in carry/legacy.py and carry/legacy_mixed.py, before 2.14: _get_backend, _device_types, _set_group_name, _set_group_desc,
  _start_coalescing, _end_coalescing, _allgather_base and _reduce_scatter_base.
"""

from collections.abc import Callable, Collection, Iterator
from datetime import timedelta
from typing import Any

import torch
import torch.distributed as dist

# Python may derive from it from 2.14.
from torch._C._distributed_c10d import Backend as Backend
from torch.distributed import distributed_c10d as c10d
from torch.utils._pytree import tree_leaves as tree_leaves
from torch.utils._pytree import tree_map_only as tree_map_only

# Functions of distributed_c10d that patch.wrap is given. The second is there from 2.8.
MAKE_GROUP, ESTIMATE_TIME = "_new_process_group_helper", "_time_estimator"
SET_TIMEOUT = "_set_pg_timeout"
# The dispatcher's operators for a single tensor.
ALL_GATHER_OPERATOR, REDUCE_SCATTER_OPERATOR = "_allgather_base_", "_reduce_scatter_base_"
# Methods that give a group's backend by name.
NAME_METHODS = ("name", "_get_backend_name")
# The modules of the collectives' functions, those through which a mode is called, and the one whose sums are FSDP2's gradients.
COLLECTIVE_MODULES = ("torch.distributed.distributed_c10d", "torch.distributed.c10d_logger")
MODE_MODULES = ("torch.overrides", "torch._compile", "torch._dynamo.eval_frame")
FSDP2_COLLECTIVES = "torch.distributed.fsdp._fully_shard._fsdp_collectives"
# The functions that sum DDP's buckets: for a rank that has joined, and for torch's own hooks.
DDP_CALLERS = (
    ("torch.nn.parallel.distributed", "_match_all_reduce_for_bwd_pass"),
    ("torch.distributed.algorithms.ddp_comm_hooks.default_hooks", "_allreduce_fut"),
)
# The last Python function before a backward pass.
BACKWARD_CALLER = ("torch.autograd.graph", "_engine_run_backward")
# The modules of the DDP hooks that give all ranks the same gradients.
AVERAGING_HOOKS = tuple(f"torch.distributed.algorithms.ddp_comm_hooks.{name}" for name in ("default_hooks", "powerSGD_hook"))
# The methods that a GradScaler and its subclasses call as they first scale a loss, and with the name of any later public one.
SCALER_STARTS, SCALER_CHECKS = "_lazy_init_scale_growth_tracker", "_check_scale_growth_tracker"

# Backends


def is_registered(backend: str) -> bool:
    return backend.upper() in dist.Backend._plugins


def has_xpu() -> bool:
    return bool(torch._C._has_xpu)


def backends_of(group: Any) -> Iterator[tuple[str, Any]]:
    """Yields each type of device with its backend, without the wrapper of TORCH_DISTRIBUTED_DEBUG=DETAIL."""
    for device in getattr(group, "_device_types", ()):
        backend = group._get_backend(device)
        yield device.type, getattr(backend, "wrapped_pg", backend)


def timeout_of(options: Any) -> timedelta | None:
    """Takes a backend's options."""
    return getattr(options, "_timeout", None)


def set_timeout(options: Any, timeout: timedelta) -> None:
    options._timeout = timeout


def add_backend(group: dist.ProcessGroup, device: str, name: str, backend: Any) -> None:
    """Does what torch does with a new backend. ringd needs it only before 2.14."""
    backend._set_sequence_number_for_group()
    group._register_backend(torch.device(device), dist.Backend.backend_type_map[name], backend)
    group._set_default_backend(dist.Backend.backend_type_map[name])


def is_held_for_python(work: Any) -> bool:
    """From 2.14, the holder of a Python backend's Work has the unknown type of operation, and the Work of Gloo or NCCL does not."""
    unknown = 100
    return bool(work._get_op_type() == unknown)


# torch's records of its groups


def default_store() -> dist.Store:
    return c10d._get_default_store()


def open_groups() -> Collection[Any]:
    """Has them oldest first."""
    return c10d._world.pg_map


def backend_config(group: Any) -> str:
    return c10d._world.pg_backend_config[group]


def record_backend(group: Any, backend: str) -> None:
    """Changes what get_backend and get_backend_config say."""
    c10d._world.pg_map[group] = dist.Backend(backend), c10d._world.pg_map[group][1]
    c10d._world.pg_backend_config[group] = str(c10d.BackendConfig(dist.Backend(backend)))


def gathered_calls() -> dict[Any, Any]:
    """Has the groups whose calls torch is gathering, to launch them together."""
    return c10d._world.pg_coalesce_state


def after_each_group(action: Callable[[Any], None]) -> None:
    """Calls it with each new group, once that has its description."""
    stock = c10d._register_process_group

    def register(group_name: Any, process_group: Any) -> None:
        stock(group_name, process_group)
        action(process_group)

    c10d._register_process_group = register


# The dispatcher, Dynamo and autograd

BELOW_BACKEND_SELECT = torch._C._dispatch_keyset_full_after(torch._C.DispatchKey.BackendSelect)
META = torch._C.DispatchKey.Meta
without_torch_function = torch._C.DisableTorchFunction


def argument_names(operator: Any) -> list[str]:
    return [argument.name for argument in operator._schema.arguments]


def hide_from_dynamo(*owners: object) -> None:
    """Inside torch.compile, Dynamo would trace any Python that torch's C++ calls. Unlike its decorator, this costs a call nothing.

    It takes functions and classes, from 2.8.
    """
    from torch._C._dynamo import eval_frame

    skip = eval_frame._FrameExecStrategy(eval_frame._FrameAction.SKIP, eval_frame._FrameAction.SKIP)
    for owner in owners:
        for method in vars(owner).values() if isinstance(owner, type) else [owner]:
            if hasattr(method, "__code__"):
                eval_frame.set_code_exec_strategy(method.__code__, skip)


def is_profiling() -> bool:
    return torch._C._autograd._profiler_enabled()


def is_in_backward() -> bool:
    return torch._C._current_graph_task_id() != -1


def is_in_reducer() -> bool:
    """Says of a call from C++ that it is DDP's, which comes as a parameter gets its gradient, or after the last."""
    node = torch._C._current_autograd_node()
    return is_in_backward() and (node is None or node.name() == "torch::autograd::AccumulateGrad")


def at_end_of_backward(action: Callable[[], None]) -> None:
    torch.autograd.Variable._execution_engine.queue_callback(action)


# Modules and tensors


def is_fsdp2(module: torch.nn.Module) -> bool:
    return hasattr(type(module), "_get_fsdp_state")


def reset_reducer(model: torch.nn.parallel.DistributedDataParallel) -> None:
    model._update_process_group(model.process_group)


def modules_of_hooks(model: torch.nn.parallel.DistributedDataParallel) -> list[str | None]:
    return [getattr(hook, "__module__", None) for hook, _ in model._comm_hooks]


def sequence_number(group_or_backend: Any) -> int:
    return int(group_or_backend._get_sequence_number_for_group())


def local_part(tensor: torch.Tensor) -> torch.Tensor:
    """Takes a DTensor or a plain one."""
    return getattr(tensor, "_local_tensor", tensor)


def forget_workers(loader: Any) -> None:
    """Keeps a copy of a DataLoader from using the original's persistent workers."""
    vars(loader).update(persistent_workers=False, _iterator=None)


def storage_swapper(storage: torch.UntypedStorage) -> Callable[[torch.UntypedStorage], None] | None:
    """Gives the method that exchanges two storages' memory, from 2.13."""
    return getattr(storage, "_swap_data_ptr_", None)
