"""The process group. torch fixes the names and the arguments of its methods."""

import collections
import ctypes
import gc
import math
from collections.abc import Iterable, Sequence
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor
from torch.nn.parallel import DistributedDataParallel

from ringd import _library
from ringd._handle import Handle
from ringd._torch import devices, sparse
from ringd._torch.call import Buffer, Call, check_alike, device_of, joined, op_name, source, target
from ringd._torch.register import NAME
from ringd._torch.work import Completer, Work

# How long destroy_process_group gives calls that nobody has waited for.
_SHUTDOWN_SECONDS = 5

Tensors = Sequence[Tensor]


def _one(tensors: Any) -> Any:
    """Unwraps torch's lists of one entry, which date from several GPUs per rank."""
    if isinstance(tensors, Tensor):
        return tensors
    if len(tensors) != 1:
        raise ValueError(f"ringd takes one tensor, or one list of them, per rank, not {len(tensors)}")
    return tensors[0]


def _root(options: Any) -> int:
    return _library.c_integer("the root", getattr(options, "rootRank", options or 0))


class ProcessGroup(dist.ProcessGroup):
    # torch asks a group's backend for these, and this group is its own backend.
    supports_splitting = supports_coalescing = supports_time_estimate = supports_shrinking = False

    def __init__(self, handle: Handle, store: dist.Store) -> None:
        super().__init__(handle.rank, handle.size)  # type: ignore[call-arg, arg-type, unused-ignore]
        self._handle, self._store, self._completer = handle, store, Completer()
        self._name, self._description = "", ""
        # DDP's join counts ranks with a scalar all-reduce, and keeps only the C++ half of its Work, which would hang.
        self._scalar_works: collections.deque[Work] = collections.deque(maxlen=1024)
        self.spare_store: dist.Store | None = None
        # Set where the launcher does not know this process's place on its node.
        self.stated_local_rank: int | None = None
        handle.after_close.append(self._completer.stop)
        handle.after_scope.append(self._reset_models)

    def _call(self, options: Any, tensor: Tensor) -> Call:
        return Call(self._handle, self._completer, options, tensor.device)

    def _check_whole(self, whole: Buffer, piece: Buffer) -> None:
        check_alike(whole.tensor, piece.tensor)
        pieces, count = self._handle.pieces(), piece.tensor.numel()
        if whole.tensor.numel() != pieces * count:
            raise ValueError(f"{pieces} ranks with {count} elements each need {pieces * count} in all, not {whole.tensor.numel()}")

    def _listed(self, tensors: Any) -> Tensors:
        """Takes the list with a tensor for each rank."""
        listed: Tensors = tensors if tensors and isinstance(tensors[0], Tensor) else _one(tensors)
        if len(listed) != self._handle.pieces():
            raise ValueError(f"the list needs a tensor for each of {self._handle.pieces()} ranks, but has {len(listed)}")
        return listed

    def _equal_pieces(self, tensors: Any, piece: Tensor, *, written: bool) -> Buffer:
        listed = self._listed(tensors)
        if any(tensor.numel() != piece.numel() for tensor in listed):
            raise ValueError(f"each tensor in the list needs {piece.numel()} elements, but they have {[t.numel() for t in listed]}")
        return joined(listed, piece, written=written)

    def _by_rank(self, buffers: Iterable[Buffer], like: Tensor) -> dict[int, Buffer]:
        ranks = self._handle.members() if self._handle.elastic else range(self._handle.size)
        placed = dict(zip(ranks, buffers, strict=True))
        for buffer in placed.values():
            check_alike(buffer.tensor, like)
        return placed

    # Collectives

    def allreduce(self, tensors: Any, opts: Any = None) -> Work:
        tensor = _one(tensors)
        if tensor.is_sparse:
            sparse.all_reduce(self._handle, tensor, op_name(opts))
            return Work([tensor], [], device=tensor.device)
        call, data = self._call(opts, tensor), target(tensor, read=True)
        call.run("all_reduce", None, data, data.address, data.address, data.count, data.dtype, data.element.op(op_name(opts)))
        work = call.work([tensor])
        if data.count == 1 and not tensor.requires_grad:
            self._scalar_works.append(work)
        return work

    def allreduce_coalesced(self, tensors: Tensors, opts: Any = None) -> Work:
        call, op = Call(self._handle, self._completer, opts, device_of(tensors)), op_name(opts)
        buffers = [target(tensor, read=True) for tensor in tensors]
        for data, code in [(data, data.element.op(op)) for data in buffers]:
            call.run("all_reduce", None, data, data.address, data.address, data.count, data.dtype, code)
        return call.work(tensors)

    def broadcast(self, tensors: Any, opts: Any = None) -> Work:
        tensor, root = _one(tensors), _root(opts)
        call, data = self._call(opts, tensor), source(tensor) if root == self._handle.rank else target(tensor)
        call.run("broadcast", None, data, data.address, data.count, data.dtype, root)
        return call.work([tensor])

    def reduce(self, tensors: Any, opts: Any = None) -> Work:
        tensor, root = _one(tensors), _root(opts)
        call, data = self._call(opts, tensor), target(tensor, read=True) if root == self._handle.rank else source(tensor)
        op = data.element.op("sum" if isinstance(opts, int) else op_name(opts))
        call.run("reduce", None, data, data.address, data.address, data.count, data.dtype, op, root)
        return call.work([tensor])

    def _all_gather_list(self, call: Call, outputs: Tensors, tensor: Tensor) -> None:
        piece = source(tensor)
        if all(output.numel() == tensor.numel() for output in outputs):
            whole = joined(outputs, tensor, written=True)
            call.run("all_gather", piece, whole, piece.address, whole.address, piece.count, piece.dtype)
            return
        buffers = self._by_rank(map(target, outputs), tensor)
        own = buffers[self._handle.rank].tensor
        if own.numel() != tensor.numel():
            raise ValueError(f"this rank's place in the list has {own.numel()} elements, but its input has {tensor.numel()}")
        devices.copy(own, piece.tensor)
        for root, data in buffers.items():
            call.run("broadcast", None, data, data.address, data.count, data.dtype, root)

    def allgather(self, output_tensors: Any, input_tensors: Any, opts: Any = None) -> Work:
        outputs, tensor = self._listed(output_tensors), _one(input_tensors)
        call = self._call(opts, tensor)
        self._all_gather_list(call, outputs, tensor)
        return call.work(outputs)

    def allgather_coalesced(self, output_lists: Sequence[Tensors], input_list: Tensors, opts: Any = None) -> Work:
        if not input_list or len(output_lists) != self._handle.pieces():
            raise ValueError(f"allgather_coalesced needs some input, and output lists for each of {self._handle.pieces()} ranks")
        if any([tensor.shape for tensor in outputs] != [tensor.shape for tensor in input_list] for outputs in output_lists):
            raise ValueError("each output list of allgather_coalesced must have the shapes of the input list")
        outputs = [tensor for listed in output_lists for tensor in listed]
        call = self._call(opts, input_list[0])
        piece, whole = joined(input_list, input_list[0], written=False), joined(outputs, input_list[0], written=True)
        call.run("all_gather", piece, whole, piece.address, whole.address, piece.count, piece.dtype)
        return call.work(outputs)

    def all_gather_single_coalesced(self, outputs: Tensors, inputs: Tensors, opts: Any = None) -> Work:
        call = Call(self._handle, self._completer, opts, device_of(inputs))
        pairs = [(target(output), source(tensor)) for output, tensor in zip(outputs, inputs, strict=True)]
        for whole, piece in pairs:
            self._check_whole(whole, piece)
        for whole, piece in pairs:
            call.run("all_gather", piece, whole, piece.address, whole.address, piece.count, piece.dtype)
        return call.work(outputs)

    def all_gather_single(self, output: Tensor, input: Tensor, opts: Any = None) -> Work:
        return self.all_gather_single_coalesced([output], [input], opts)

    def reduce_scatter(self, output_tensors: Any, input_tensors: Any, opts: Any = None) -> Work:
        output, inputs = _one(output_tensors), self._listed(input_tensors)
        call, piece = self._call(opts, output), target(output)
        op = piece.element.op(op_name(opts))
        if all(tensor.numel() == output.numel() for tensor in inputs):
            whole = joined(inputs, output, written=False)
            call.run("reduce_scatter", whole, piece, whole.address, piece.address, piece.count, piece.dtype, op)
            return call.work([output])
        buffers = self._by_rank(map(source, inputs), output)
        own = buffers[self._handle.rank]
        if own.count != piece.count:
            raise ValueError(f"this rank's place in the list has {own.tensor.numel()} elements, but its output has {output.numel()}")
        for root, data in buffers.items():
            call.run("reduce", data, piece if data is own else None, data.address, piece.address, data.count, data.dtype, op, root)
        return call.work([output])

    def reduce_scatter_single_coalesced(self, outputs: Tensors, inputs: Tensors, opts: Any = None) -> Work:
        call, op = Call(self._handle, self._completer, opts, device_of(inputs)), op_name(opts)
        pairs = [(target(output), source(tensor)) for output, tensor in zip(outputs, inputs, strict=True)]
        for piece, whole in pairs:
            self._check_whole(whole, piece)
        for piece, whole, code in [(piece, whole, piece.element.op(op)) for piece, whole in pairs]:
            call.run("reduce_scatter", whole, piece, whole.address, piece.address, piece.count, piece.dtype, code)
        return call.work(outputs)

    def reduce_scatter_single(self, output: Tensor, input: Tensor, opts: Any = None) -> Work:
        return self.reduce_scatter_single_coalesced([output], [input], opts)

    def gather(self, output_tensors: Any, input_tensors: Any, opts: Any = None) -> Work:
        tensor, root = _one(input_tensors), _root(opts)
        call, piece = self._call(opts, tensor), source(tensor)
        whole = self._equal_pieces(output_tensors, tensor, written=True) if root == self._handle.rank else None
        call.run("gather", piece, whole, piece.address, whole.address if whole else None, piece.count, piece.dtype, root)
        return call.work(self._listed(output_tensors) if whole else [])

    def scatter(self, output_tensors: Any, input_tensors: Any, opts: Any = None) -> Work:
        output, root = _one(output_tensors), _root(opts)
        call, piece = self._call(opts, output), target(output)
        whole = self._equal_pieces(input_tensors, output, written=False) if root == self._handle.rank else None
        call.run("scatter", whole, piece, whole.address if whole else None, piece.address, piece.count, piece.dtype, root)
        return call.work([output])

    def _counts(self, tensor: Tensor, splits: Sequence[int]) -> list[int]:
        pieces, rows = self._handle.pieces(), len(tensor) if tensor.dim() else 1
        splits = splits or [rows // pieces] * pieces
        if len(splits) != pieces or min(splits) < 0 or sum(splits) != rows:
            raise ValueError(f"cannot split {rows} rows among {pieces} ranks as {list(splits)}")
        return [split * math.prod(tensor.shape[1:]) for split in splits]

    def _exchange(self, call: Call, taken: Buffer, sent: Buffer, taken_counts: list[int], sent_counts: list[int]) -> None:
        parts, counts = sent.element.parts, ctypes.c_size_t * len(sent_counts)
        arguments = sent.address, counts(*(n * parts for n in sent_counts)), taken.address, counts(*(n * parts for n in taken_counts))
        call.run("all_to_all_v", sent, taken, *arguments, sent.dtype)

    def all_to_all_single(
        self, output: Tensor, input: Tensor, output_split_sizes: Sequence[int], input_split_sizes: Sequence[int], opts: Any = None
    ) -> Work:
        check_alike(output, input)
        call, taken, sent = self._call(opts, input), target(output), source(input)
        if sent.address == taken.address:
            sent = source(input.detach().clone())
        self._exchange(call, taken, sent, self._counts(output, output_split_sizes), self._counts(input, input_split_sizes))
        return call.work([output])

    def alltoall(self, output_tensors: Tensors, input_tensors: Tensors, opts: Any = None) -> Work:
        outputs, inputs = self._listed(output_tensors), self._listed(input_tensors)
        call = self._call(opts, inputs[0])
        taken, sent = joined(outputs, inputs[0], written=True), joined(inputs, inputs[0], written=False)
        self._exchange(call, taken, sent, [tensor.numel() for tensor in outputs], [tensor.numel() for tensor in inputs])
        return call.work(outputs)

    def barrier(self, opts: Any = None) -> Work:
        call = Call(self._handle, self._completer, opts, devices.CPU)
        call.run("barrier", None, None)
        # As with Gloo, earlier calls have left their results, whether or not anyone waits for them.
        self._handle.reap()
        return call.work([])

    def send(self, tensors: Any, dstRank: int, tag: int) -> Work:
        tensor = _one(tensors)
        call, data = self._call(None, tensor), source(tensor)
        peer, tag = _library.c_integer("the peer", dstRank), _library.c_integer("the tag", tag, 64)
        call.run("send", data, None, data.address, data.count, data.dtype, peer, tag)
        work = call.work([tensor])
        work.is_message = True
        return work

    def recv(self, tensors: Any, srcRank: int, tag: int) -> Work:
        tensor, sender = _one(tensors), ctypes.c_int()
        call, data = self._call(None, tensor), target(tensor)
        peer, tag = _library.c_integer("the peer", srcRank), _library.c_integer("the tag", tag, 64)
        call.run("recv", sender, data, data.address, data.count, data.dtype, peer, tag, ctypes.byref(sender))
        work = call.work([tensor])
        work.is_message, work.sender = True, sender
        return work

    def recv_anysource(self, tensors: Any, tag: int) -> Work:
        return self.recv(tensors, _library.ANY_RANK, tag)

    # The names in earlier releases of torch
    _allgather_base, allgather_into_tensor_coalesced = all_gather_single, all_gather_single_coalesced
    _reduce_scatter_base, reduce_scatter_tensor_coalesced = reduce_scatter_single, reduce_scatter_single_coalesced
    alltoall_base = all_to_all_single

    # Life cycle and names

    def abort(self) -> None:
        if not self._handle.closed:
            self._handle.abort("the process group was aborted")
            self._handle.close()

    def shutdown(self) -> None:
        if self._handle.is_ours():
            self._handle.drain(_SHUTDOWN_SECONDS)
            self._handle.close()

    def _reset_models(self) -> None:
        """Makes DDP forget a step that was cut short, and that each rank left at another point."""
        self._completer.flush()
        for found in gc.get_objects():
            if issubclass(type(found), DistributedDataParallel) and vars(found).get("process_group") is self and "reducer" in vars(found):
                found._update_process_group(self)
                found.require_forward_param_sync = True

    def getBackendName(self) -> str:
        return NAME

    name = _get_backend_name = getBackendName

    def _get_backend(self, device: torch.device) -> Any:
        return self

    @property
    def _device_types(self) -> list[torch.device]:
        return devices.supported()

    def get_group_store(self) -> dist.Store:
        return self._store

    def _set_group_name(self, name: str) -> None:
        self._name = name

    def getGroupName(self) -> str:
        return self._name

    def _set_group_desc(self, description: str) -> None:
        self._description = description

    def getGroupDesc(self) -> str:
        return self._description

    setGroupName, setGroupDesc = _set_group_name, _set_group_desc
    group_name, group_desc = property(getGroupName), property(getGroupDesc)

    def _start_coalescing(self, device: torch.device) -> None:
        raise NotImplementedError("ringd coalesces collectives without a device; leave _coalescing_manager's device out")
