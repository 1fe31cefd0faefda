"""Times a training step under DDP and FSDP2: on Gloo, on ringd, and with no communication."""

from collections.abc import Callable

import torch
import torch.distributed as dist
from torch import nn
from torch.distributed.algorithms.ddp_comm_hooks.debugging_hooks import noop_hook
from torch.distributed.device_mesh import DeviceMesh
from torch.distributed.fsdp import fully_shard
from torch.nn.parallel import DistributedDataParallel
from torch.testing._internal.distributed import fake_pg

from torch_race import Step, new_group, race

Wrapper = Callable[[nn.TransformerEncoder, dist.ProcessGroup], nn.Module]


def ddp(model: nn.TransformerEncoder, group: dist.ProcessGroup) -> nn.Module:
    if dist.get_backend(group) != "fake":
        return DistributedDataParallel(model, process_group=group, gradient_as_bucket_view=True)
    # DDP's set-up needs real answers from the other ranks.
    wrapped = DistributedDataParallel(model, gradient_as_bucket_view=True)
    wrapped.register_comm_hook(None, noop_hook)
    return wrapped


def fsdp2(model: nn.TransformerEncoder, group: dist.ProcessGroup) -> nn.Module:
    mesh = DeviceMesh.from_group(group, "cpu")
    for part in (*model.layers, model):
        fully_shard(part, mesh=mesh)
    return model


def training_step(wrap: Wrapper, group: dist.ProcessGroup) -> Step:
    """A 4-layer transformer encoder with 12.6 million parameters, on 2 sequences of 32 tokens per rank."""
    torch.manual_seed(0)
    model = wrap(nn.TransformerEncoder(nn.TransformerEncoderLayer(512, 8, 2048, dropout=0, batch_first=True), 4), group)
    optimizer, batch = torch.optim.SGD(model.parameters(), lr=1e-3), torch.randn(2, 32, 512)

    def step() -> None:
        optimizer.zero_grad()
        model(batch).square().mean().backward()
        optimizer.step()

    return step


def main() -> None:
    torch.set_num_threads(1)
    # What the fake backend leaves in its outputs must not slow the arithmetic.
    torch.set_flush_denormal(True)
    dist.init_process_group("ringd")
    assert fake_pg  # importing it registers the backend
    groups = {"Gloo": new_group("gloo"), "ringd": new_group("ringd"), "No communication": new_group("fake")}
    for kind, wrap in ("DDP", ddp), ("FSDP2", fsdp2):
        race({f"{kind}/{name}": training_step(wrap, group) for name, group in groups.items()})
    dist.destroy_process_group()


if __name__ == "__main__":
    main()
