"""The calls of a process group, whichever way torch reaches them. torch fixes their names and arguments."""

import ctypes
import functools
import math
import os
from collections.abc import Sequence
from datetime import timedelta
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor

from ringd import _library, _settings
from ringd._compress import Compression
from ringd._errors import Fault, Refusal
from ringd._handle import Handle
from ringd._torch import private
from ringd._torch.carry import devices, elastic_guard, gradients, reduction, sparse
from ringd._torch.carry.buffers import Buffer, addresses, apart, check_alike, device_of, element_of, source, target
from ringd._torch.carry.call import BRIEF_BYTES, Call
from ringd._torch.carry.reduction import Reduction
from ringd._torch.carry.work import Completer, Work
from ringd._torch.lookup import NAME

# How long destroy_process_group gives calls that nobody has waited for.
_SHUTDOWN_SECONDS = 5
_AllreduceOptions = dist.AllreduceOptions
_NO_TIMEOUT = _AllreduceOptions().timeout
_KNOWS_BLOCKING = hasattr(_AllreduceOptions, "asyncOp")
# torch's dispatcher then keeps nested and negated tensors from the backend.
_DISPATCHED = torch.__version__ >= "2.14"

Tensors = Sequence[Tensor]


def timeout_ms(timeout: timedelta, unless: str = "RINGD_TIMEOUT") -> int:
    """torch's timeout for the library, where zero leaves it to a variable that is set."""
    return 0 if os.environ.get(unless) else _library.milliseconds(timeout.total_seconds() or math.inf)


def _one(tensors: Any) -> Any:
    """Unwraps torch's lists of one entry, which date from several GPUs per rank."""
    if isinstance(tensors, Tensor):
        return tensors
    if len(tensors) != 1:
        raise Refusal(f"ringd takes one tensor, or one list of them, per rank, not {len(tensors)}")
    return tensors[0]


def _check_same(tensors: Tensors) -> None:
    if len({(tensor.dtype, tensor.shape, tensor.device) for tensor in tensors}) > 1:
        raise Refusal("the tensors of the list must have one type, shape and device")


def _copy_to(tensors: Tensors, result: Tensor) -> None:
    for tensor in tensors:
        devices.copy(tensor, result)


def _root(options: Any) -> int:
    return _library.c_integer("the root", getattr(options, "rootRank", options or 0))


class Collectives:
    """A blocking call returns None, and any other its Work."""

    _new_work = Work

    def __init__(self, handle: Handle, timeout: timedelta, replaced: str | None) -> None:
        self._handle, self._completer, self._timeout, self._replaced = handle, Completer(), timeout, replaced
        handle.serve_torch(replaced)
        self._check_gradients = elastic_guard.GradientCheck(handle)
        # The works so far, between start_coalescing and end_coalescing.
        self._coalesced: list[Work] | None = None
        # The library's type and op for the all-reduces that may take the short way, by torch's.
        self._codes: dict[tuple[torch.dtype, int], tuple[int, int]] = {}
        self._collectives = 0
        self._compress = _settings.compression()
        # Sparse all-reduces may end after later collectives.
        self._sparse: list[sparse.AllReduce] = []
        self.spare_store: dist.Store | None = None
        # Set where the launcher does not know this process's place on its node.
        self.stated_local_rank: int | None = None
        handle.after_close.append(self._completer.stop)
        handle.after_scope.append(self._completer.flush)

    def _call(self, options: Any, tensor: Tensor) -> Call:
        return Call(self._handle, options, tensor.device)

    def _work(self, call: Call, result: Tensors) -> Work | None:
        self._collectives += 1
        return None if call.blocking else self._pending(call, result)

    def _pending(self, call: Call, result: Tensors) -> Work:
        work = self._new_work(list(result), call.requests, self._completer, call.device, call.error)
        if self._coalesced is not None:
            self._coalesced.append(work)
        return work

    def _compression(self, op: Reduction, data: Buffer) -> Compression | None:
        return gradients.compression(self._handle, self._compress, op.name, data) if self._compress else None

    def _check_whole(self, whole: Buffer, piece: Buffer) -> None:
        check_alike(whole.tensor, piece.tensor)
        pieces, count, total = self._handle.pieces(), piece.tensor.numel(), whole.tensor.numel()
        if total != pieces * count:
            message = f"{pieces} ranks with {count} elements each need {pieces * count} in all, not {total}"
            raise elastic_guard.wrong_pieces(self._handle, total == self._handle.size * count, message)

    def _listed(self, tensors: Any, like: Tensor | None = None) -> Tensors:
        """Takes the list with a tensor for each rank."""
        listed: Tensors = tensors if tensors and isinstance(tensors[0], Tensor) else _one(tensors)
        if len(listed) != (pieces := self._handle.pieces()):
            message = f"the list needs a tensor for each of {pieces} ranks, but has {len(listed)}"
            raise elastic_guard.wrong_pieces(self._handle, len(listed) == self._handle.size, message)
        for tensor in listed:
            check_alike(tensor, listed[0] if like is None else like)
        return listed

    def _equal_pieces(self, tensors: Any, piece: Tensor) -> Tensors:
        listed = self._listed(tensors, piece)
        if any(tensor.numel() != piece.numel() for tensor in listed):
            raise Refusal(f"each tensor in the list needs {piece.numel()} elements, but they have {[t.numel() for t in listed]}")
        return listed

    def _ranks(self) -> Sequence[int]:
        return self._handle.members() if self._handle.elastic else range(self._handle.size)

    def _beside(self, piece: Buffer, pieces: list[Buffer]) -> Buffer:
        """An input may be this rank's own place among the outputs, and is copied if it is any other."""
        return piece if piece.address == pieces[self._ranks().index(self._handle.rank)].address else apart([piece], pieces)[0]

    # Collectives

    def allreduce(self, tensors: Any, opts: Any = None) -> Work | None:
        # The short way is for the commonest call of all, on a plain CPU tensor. It saves a small one half its time.
        if type(opts) is _AllreduceOptions and len(tensors) == 1:
            tensor = tensors[0]
            codes = self._codes.get((tensor.dtype, hash(opts.reduceOp)))
            is_plain = type(tensor) is Tensor and (_DISPATCHED or devices.is_ordinary(tensor)) and tensor.is_cpu and tensor.is_contiguous()
            if codes and is_plain and opts.timeout == _NO_TIMEOUT and self._coalesced is None:
                self._collectives += 1
                address = tensor.data_ptr()
                if _KNOWS_BLOCKING and not opts.asyncOp:
                    self._handle.all_reduce(address, tensor.numel(), codes[0], codes[1])
                    return None
                arguments = address, address, tensor.numel(), *codes
                try:
                    request = self._handle.begin("all_reduce", arguments, tensor, brief=tensor.nbytes <= BRIEF_BYTES)
                except Fault as fault:
                    return self._new_work([tensor], [], error=fault)
                return self._new_work([tensor], [request] if request else [], self._completer)
        if not isinstance(tensors, Tensor) and len(tensors) > 1:
            return self._all_reduce_several(tensors, opts)
        tensor = _one(tensors)
        if tensor.is_sparse:
            return self.allreduce_sparse(tensors, opts)
        return Collectives.allreduce_coalesced(self, [tensor], opts)

    def _all_reduce_several(self, tensors: Tensors, opts: Any) -> Work | None:
        """Gloo counts each tensor of a list as a rank of its own."""
        call, op = Call(self._handle, opts, device_of(tensors)), Reduction(opts)
        _check_same(tensors)
        total = source(op.over(tensors))
        call.after = functools.partial(_copy_to, tensors, total.tensor)
        call.run("all_reduce", None, [total], total.address, total.address, total.count, total.dtype, op.code(total))
        return self._work(call, tensors)

    def allreduce_sparse(self, tensors: Any, opts: Any = None) -> Work:
        tensor, op = _one(tensors), Reduction(opts)
        request = sparse.AllReduce(self._handle, self._ranks(), tensor, op.name if op.factor is None else "PREMUL_SUM")
        if getattr(opts, "asyncOp", True) and tensor.is_cpu and not self._handle.elastic:
            self._sparse = [*(earlier for earlier in self._sparse if not earlier.done()), request]
            self._completer.alone(request.finish)
            return self._new_work([tensor], [request], self._completer)
        request.finish()
        request.wait()
        if self._handle.elastic:
            self._handle.call("barrier")  # only a collective succeeds on all survivors or on none
        if self._sums_gradients(op):
            self._check_gradients()
        return self._new_work([tensor], [], device=tensor.device)

    def _sums_gradients(self, op: Reduction) -> bool:
        return self._handle.elastic and op.name == "sum" and private.is_in_backward()

    def allreduce_coalesced(self, tensors: Tensors, opts: Any = None) -> Work | None:
        call, op = Call(self._handle, opts, device_of(tensors)), Reduction(opts)
        if self._sums_gradients(op):
            call.after = self._check_gradients
        buffers = [target(tensor, read=True) for tensor in tensors]
        for data, sent, code in [(data, op.input(data), op.code(data)) for data in buffers]:
            brief = data.tensor.nbytes <= BRIEF_BYTES
            call.run(
                "all_reduce",
                sent,
                [data],
                sent.address,
                data.address,
                data.count,
                data.dtype,
                code,
                brief=brief,
                how=self._compression(op, sent),
            )
            if op.factor is None and data.element.parts == 1 and call.stream is None and not (self._handle.elastic or self._compress):
                self._codes[data.tensor.dtype, reduction.KINDS[op.name]] = data.dtype, code
        return self._work(call, tensors)

    def broadcast(self, tensors: Any, opts: Any = None) -> Work | None:
        listed, root = [tensors] if isinstance(tensors, Tensor) else list(tensors), _root(opts)
        tensor = listed[getattr(opts, "rootTensor", 0)] if len(listed) > 1 else _one(listed)
        call, data = self._call(opts, tensor), source(tensor) if root == self._handle.rank else target(tensor)
        if len(listed) > 1:
            _check_same(listed)
            call.after = functools.partial(_copy_to, listed, data.tensor)
        # A rank that expects nothing may not know its type.
        call.run("broadcast", None, [data], data.address, data.count, data.dtype if data.count else element_of(torch.uint8).dtype, root)
        return self._work(call, listed)

    def reduce(self, tensors: Any, opts: Any = None) -> Work | None:
        tensor, root, op = _one(tensors), _root(opts), Reduction(None if isinstance(opts, int) else opts)
        call, data = self._call(opts, tensor), target(tensor, read=True) if root == self._handle.rank else source(tensor)
        sent = op.input(data)
        call.run(
            "reduce", sent, [data], sent.address, data.address, data.count, data.dtype, op.code(data), root, how=self._compression(op, sent)
        )
        return self._work(call, [tensor])

    def _all_gather_list(self, call: Call, outputs: Tensors, tensor: Tensor) -> None:
        piece, pieces = source(tensor), [target(output) for output in outputs]
        if all(data.count == piece.count for data in pieces):
            piece = self._beside(piece, pieces)
            call.run("all_gather", piece, pieces, piece.address, addresses(pieces), piece.count, piece.dtype, listed=True)
            return
        by_rank = dict(zip(self._ranks(), pieces, strict=True))
        own = by_rank[self._handle.rank].tensor
        if own.numel() != tensor.numel():
            raise Refusal(f"this rank's place in the list has {own.numel()} elements, but its input has {tensor.numel()}")
        devices.copy(own, piece.tensor)
        for root, data in by_rank.items():
            call.run("broadcast", None, [data], data.address, data.count, data.dtype, root)

    def allgather(self, output_tensors: Any, input_tensors: Any, opts: Any = None) -> Work | None:
        tensor = _one(input_tensors)
        call, outputs = self._call(opts, tensor), self._listed(output_tensors, tensor)
        self._all_gather_list(call, outputs, tensor)
        return self._work(call, outputs)

    def allgather_coalesced(self, output_lists: Sequence[Tensors], input_list: Tensors, opts: Any = None) -> Work | None:
        if not input_list or len(output_lists) != self._handle.pieces():
            raise Refusal(f"allgather_coalesced needs some input, and output lists for each of {self._handle.pieces()} ranks")
        if any([tensor.shape for tensor in outputs] != [tensor.shape for tensor in input_list] for outputs in output_lists):
            raise Refusal("each output list of allgather_coalesced must have the shapes of the input list")
        call = Call(self._handle, opts, device_of(input_list))
        columns = [self._listed(column, tensor) for tensor, *column in zip(input_list, *output_lists, strict=True)]
        for tensor, outputs in zip(input_list, columns, strict=True):
            self._all_gather_list(call, outputs, tensor)
        return self._work(call, [tensor for listed in output_lists for tensor in listed])

    def all_gather_single_coalesced(self, outputs: Tensors, inputs: Tensors, opts: Any = None) -> Work | None:
        call = Call(self._handle, opts, device_of(inputs))
        pairs = [(target(output), source(tensor)) for output, tensor in zip(outputs, inputs, strict=True)]
        for whole, piece in pairs:
            self._check_whole(whole, piece)
        for whole, piece in pairs:
            call.run("all_gather", piece, [whole], piece.address, whole.address, piece.count, piece.dtype)
        return self._work(call, outputs)

    def all_gather_single(self, output: Tensor, input: Tensor, opts: Any = None) -> Work | None:
        return Collectives.all_gather_single_coalesced(self, [output], [input], opts)

    def reduce_scatter(self, output_tensors: Any, input_tensors: Any, opts: Any = None) -> Work | None:
        output, op = _one(output_tensors), Reduction(opts)
        call, piece = self._call(opts, output), target(output)
        code, pieces = op.code(piece), self._around([op.input(source(tensor)) for tensor in self._listed(input_tensors, output)], piece)
        if all(data.count == piece.count for data in pieces):
            call.run("reduce_scatter", pieces, [piece], addresses(pieces), piece.address, piece.count, piece.dtype, code, listed=True)
            return self._work(call, [output])
        by_rank = dict(zip(self._ranks(), pieces, strict=True))
        own = by_rank[self._handle.rank]
        if own.count != piece.count:
            raise Refusal(f"this rank's place in the list has {own.tensor.numel()} elements, but its output has {output.numel()}")
        for root, data in by_rank.items():
            call.run("reduce", data, [piece] if data is own else [], data.address, piece.address, data.count, data.dtype, code, root)
        return self._work(call, [output])

    def _around(self, pieces: list[Buffer], piece: Buffer) -> list[Buffer]:
        """An output may be this rank's own place among the inputs. Any other input that it overlaps is copied."""
        own = self._ranks().index(self._handle.rank)
        if pieces[own].address != piece.address:
            return apart(pieces, [piece])
        return [*apart(pieces[:own], [piece]), pieces[own], *apart(pieces[own + 1 :], [piece])]

    def reduce_scatter_single_coalesced(self, outputs: Tensors, inputs: Tensors, opts: Any = None) -> Work | None:
        call, op = Call(self._handle, opts, device_of(inputs)), Reduction(opts)
        pairs = [(target(output), op.input(source(tensor))) for output, tensor in zip(outputs, inputs, strict=True)]
        for piece, whole in pairs:
            self._check_whole(whole, piece)
        for piece, whole, code in [(piece, whole, op.code(piece)) for piece, whole in pairs]:
            call.run(
                "reduce_scatter",
                whole,
                [piece],
                whole.address,
                piece.address,
                piece.count,
                piece.dtype,
                code,
                how=self._compression(op, whole),
            )
        return self._work(call, outputs)

    def reduce_scatter_single(self, output: Tensor, input: Tensor, opts: Any = None) -> Work | None:
        return Collectives.reduce_scatter_single_coalesced(self, [output], [input], opts)

    def gather(self, output_tensors: Any, input_tensors: Any, opts: Any = None) -> Work | None:
        tensor, root = _one(input_tensors), _root(opts)
        call, piece = self._call(opts, tensor), source(tensor)
        outputs = self._equal_pieces(output_tensors, tensor) if root == self._handle.rank else []
        if pieces := [target(output) for output in outputs]:
            piece = self._beside(piece, pieces)
        call.run("gather", piece, pieces, piece.address, addresses(pieces), piece.count, piece.dtype, root, listed=True)
        return self._work(call, outputs)

    def gather_single(self, output: Tensor, input: Tensor, opts: Any = None) -> Work | None:
        call, piece, root = self._call(opts, input), source(input), _root(opts)
        wholes = [target(output)] if root == self._handle.rank else []
        for whole in wholes:
            self._check_whole(whole, piece)
        call.run("gather", piece, wholes, piece.address, wholes[0].address if wholes else None, piece.count, piece.dtype, root)
        return self._work(call, [output])

    def scatter(self, output_tensors: Any, input_tensors: Any, opts: Any = None) -> Work | None:
        output, root = _one(output_tensors), _root(opts)
        call, piece, pieces = self._call(opts, output), target(output), []
        if root == self._handle.rank:
            pieces = self._around([source(tensor) for tensor in self._equal_pieces(input_tensors, output)], piece)
        call.run("scatter", pieces, [piece], addresses(pieces), piece.address, piece.count, piece.dtype, root, listed=True)
        return self._work(call, [output])

    def _counts(self, tensor: Tensor, splits: Sequence[int]) -> "ctypes.Array[ctypes.c_size_t]":
        pieces, rows = self._handle.pieces(), len(tensor) if tensor.dim() else 1
        splits = splits or [rows // pieces] * pieces
        if len(splits) != pieces or min(splits) < 0 or sum(splits) != rows:
            message = f"cannot split {rows} rows among {pieces} ranks as {list(splits)}"
            raise elastic_guard.wrong_pieces(self._handle, len(splits) == self._handle.size, message)
        row = math.prod(tensor.shape[1:]) * element_of(tensor.dtype).parts
        return (ctypes.c_size_t * pieces)(*[split * row for split in splits])

    def all_to_all_single(
        self, output: Tensor, input: Tensor, output_split_sizes: Sequence[int], input_split_sizes: Sequence[int], opts: Any = None
    ) -> Work | None:
        check_alike(output, input)
        call, taken = self._call(opts, input), target(output)
        (sent,) = apart([source(input)], [taken])
        arguments = sent.address, self._counts(input, input_split_sizes), taken.address, self._counts(output, output_split_sizes)
        call.run("all_to_all_v", sent, [taken], *arguments, sent.dtype)
        return self._work(call, [output])

    def alltoall(self, output_tensors: Tensors, input_tensors: Tensors, opts: Any = None) -> Work | None:
        inputs = self._listed(input_tensors)
        call, outputs = self._call(opts, inputs[0]), self._listed(output_tensors, inputs[0])
        taken = [target(tensor) for tensor in outputs]
        sent, counts = apart([source(tensor) for tensor in inputs], taken), ctypes.c_size_t * len(taken)
        arguments = addresses(sent), counts(*[data.count for data in sent]), addresses(taken), counts(*[data.count for data in taken])
        call.run("all_to_all_v", sent, taken, *arguments, sent[0].dtype, listed=True)
        return self._work(call, outputs)

    def barrier(self, opts: Any = None) -> Work | None:
        call = Call(self._handle, opts, devices.CPU)
        call.run("barrier", None, [], brief=True)
        # As with Gloo, earlier calls have left their results, whether or not anyone waits for them.
        self._handle.reap()
        call.requests += (request for request in self._sparse if not request.done())
        for request in call.requests if call.blocking else ():
            request.wait()
        return self._work(call, [])

    def monitored_barrier(self, options: Any, wait_all_ranks: bool = False) -> None:
        """Any ringd call that times out names all the ranks that are missing."""
        timeout = getattr(options, "timeout", options)
        is_given = timeout is not None and timeout >= timedelta(0)
        self._handle.call("barrier", timeout_ms=_library.milliseconds(timeout.total_seconds() or 0.001) if is_given else 0)
        self._handle.reap()

    def _message(self, call: Call, tensor: Tensor) -> Work:
        work = self._pending(call, [tensor])
        work.is_message, work.deadline = True, self._handle.timeout_seconds
        return work

    def send(self, tensors: Any, dstRank: int, tag: int) -> Work:
        tensor = _one(tensors)
        call, data = self._call(None, tensor), source(tensor)
        peer, tag = _library.c_integer("the peer", dstRank), _library.c_integer("the tag", tag, 64)
        call.run("send", data, [], data.address, data.count, data.dtype, peer, tag)
        return self._message(call, tensor)

    def recv(self, tensors: Any, srcRank: int, tag: int) -> Work:
        tensor, sender = _one(tensors), ctypes.c_int()
        call, data = self._call(None, tensor), target(tensor, read=True)  # a shorter send leaves the rest
        peer, tag = _library.c_integer("the peer", srcRank), _library.c_integer("the tag", tag, 64)
        call.run("recv", sender, [data], data.address, data.count, data.dtype, peer, tag, ctypes.byref(sender))
        for request in call.requests:
            request._is_receive = True
        work = self._message(call, tensor)
        work.sender = sender
        return work

    def recv_anysource(self, tensors: Any, tag: int) -> Work:
        return Collectives.recv(self, tensors, _library.ANY_RANK, tag)

    def start_coalescing(self) -> None:
        """Calls start at once all the same. Only their Work is shared."""
        self._coalesced = []

    def end_coalescing(self) -> Work:
        works, self._coalesced = self._coalesced or [], None
        return self._new_work.of_all(works, self._completer)

    # Life cycle

    def getBackendName(self) -> str:
        return NAME

    def name(self) -> str:
        return self._replaced or NAME

    _get_backend_name = name

    def _get_sequence_number_for_group(self) -> int:
        return self._collectives

    def _set_sequence_number_for_group(self) -> None:
        """Like Gloo, every rank starts at zero."""

    def set_timeout(self, timeout: timedelta) -> None:
        """Unlike the timeout that the group was made with, this overrides RINGD_TIMEOUT."""
        self._timeout = timeout
        self._handle.set_timeout(_library.milliseconds(timeout.total_seconds() or math.inf))

    _set_default_timeout = set_timeout

    def abort(self) -> None:
        if not self._handle.closed:
            self._handle.abort("the process group was aborted")
            self._handle.close()

    def shutdown(self) -> None:
        if self._handle.is_ours():
            self._handle.drain(_SHUTDOWN_SECONDS, self._sparse)
            self._handle.close()
