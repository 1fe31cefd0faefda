"""All-reduce of sparse tensors: every rank gathers all entries, and adds them in rank order."""

import zlib

import torch
from torch import Tensor

from ringd._handle import Handle
from ringd._torch import buffers, devices


def _all_gather(handle: Handle, piece: Tensor) -> Tensor:
    source = buffers.source(piece)
    whole = piece.new_empty((handle.pieces(), *piece.shape))
    handle.call("all_gather", source.address, whole.data_ptr(), source.count, source.dtype, stream=devices.stream_for(piece.device))
    return whole


def _all_entries(handle: Handle, entries: Tensor, counts: list[int]) -> Tensor:
    padded = entries.new_zeros((max(counts), *entries.shape[1:]))
    padded[: len(entries)] = entries
    return torch.cat([piece[:count] for piece, count in zip(_all_gather(handle, padded), counts, strict=True)])


@torch.no_grad()
def all_reduce(handle: Handle, tensor: Tensor, op: str) -> None:
    """It blocks: its later steps depend on the first one's result, and no other collective may come between them."""
    if op not in ("sum", "avg"):
        raise ValueError(f"ringd reduces sparse tensors with sum or avg, not {op}")
    own = tensor.detach().coalesce()
    form = zlib.crc32(repr((tuple(own.shape), own.sparse_dim(), own.dtype, op)).encode())
    counts, forms = _all_gather(handle, torch.tensor([own._nnz(), form])).T.tolist()
    if len(set(forms)) > 1:
        others = [rank for rank, theirs in enumerate(forms) if theirs != form]
        raise ValueError(f"sparse all-reduce mismatch: this rank passed {own.dtype} of shape {tuple(own.shape)}; ranks {others} differ")
    indices, values = _all_entries(handle, own.indices().T, counts), _all_entries(handle, own.values(), counts)
    total = torch.sparse_coo_tensor(indices.T, values, own.shape, check_invariants=True).coalesce()
    tensor.copy_(total / len(counts) if op == "avg" else total)
