"""All-reduce of sparse tensors: every rank gets all entries, and adds them in rank order.

Only the sizes go by a collective. The entries follow as messages, so the program may start other collectives meanwhile.
"""

import ctypes
import itertools
import threading
import zlib
from collections.abc import Sequence

import torch
from torch import Tensor

from ringd._errors import Refusal
from ringd._handle import Handle
from ringd._request import Pending
from ringd._torch.carry import buffers

# torch's own tags have 32 bits.
_tags = itertools.count(1 << 32)


class AllReduce(Pending):
    """Has begun once it is made. Some thread must then call ``finish``."""

    def __init__(self, handle: Handle, ranks: Sequence[int], tensor: Tensor, op: str) -> None:
        if op not in ("sum", "avg"):
            raise Refusal(f"ringd reduces sparse tensors with sum or avg, not {op}")
        self._group, self._ranks, self._tensor, self._op = handle, ranks, tensor, op
        self._own, self._finished = tensor.detach().coalesce().cpu(), threading.Event()
        self._form = zlib.crc32(repr((tuple(tensor.shape), tensor.sparse_dim(), tensor.dtype, op)).encode())
        header = buffers.source(torch.tensor([len(self._own.values()), self._form, next(_tags)], device="cpu"))
        self._headers = header.tensor.new_empty((len(ranks), header.count))
        arguments = header.address, self._headers.data_ptr(), header.count, header.dtype
        self._calls = [handle.start("all_gather", *arguments, buffers=(header, self._headers))]

    def finish(self) -> None:
        try:
            with torch.inference_mode(self._tensor.is_inference()), torch.no_grad():
                self._add_up(self._exchange())
        except Exception as error:
            self._error = error
        finally:
            self._finished.set()

    def _exchange(self) -> list[tuple[Tensor, Tensor]]:
        self._calls[0].wait()
        counts, forms, tags = self._headers.T.tolist()
        if others := [rank for rank, form in zip(self._ranks, forms, strict=True) if form != self._form]:
            passed = f"{self._own.dtype} of shape {tuple(self._own.shape)}"
            raise Refusal(f"sparse all-reduce mismatch: this rank passed {passed}; ranks {others} differ")
        own, own_tag = (self._own.indices().T.contiguous(), self._own.values().contiguous()), tags[self._ranks.index(self._group.rank)]
        entries = []
        for rank, count, tag in zip(self._ranks, counts, tags, strict=True):
            if rank == self._group.rank:
                entries.append(own)
                continue
            entries.append(theirs := (own[0].new_empty((count, *own[0].shape[1:])), own[1].new_empty((count, *own[1].shape[1:]))))
            for sent, taken in zip(map(buffers.source, own), map(buffers.target, theirs), strict=True):
                sender = ctypes.c_int()
                receipt = taken.address, taken.count, taken.dtype, rank, tag, ctypes.byref(sender)
                self._calls.append(self._group.start("recv", *receipt, buffers=(taken, sender)))
                self._calls.append(self._group.start("send", sent.address, sent.count, sent.dtype, rank, own_tag, buffers=sent))
        for call in self._calls:
            call._expire_after(self._group.timeout_seconds())
            call.wait()
        return entries

    def _add_up(self, entries: list[tuple[Tensor, Tensor]]) -> None:
        indices, values = (torch.cat(pieces) for pieces in zip(*entries, strict=True))
        total = torch.sparse_coo_tensor(indices.T, values, self._own.shape, check_invariants=True, device="cpu").coalesce()
        self._tensor.copy_((total / len(entries) if self._op == "avg" else total).to(self._tensor.device))

    def done(self) -> bool:
        return self._finished.is_set()

    def _ends_within(self, timeout: float | None) -> bool:
        return self._finished.wait(timeout)

    def cancel(self) -> None:
        for call in self._calls:
            call.cancel()
