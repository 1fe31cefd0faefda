from pathlib import Path

import torch
import torch.distributed as dist
import torch.distributed.checkpoint as checkpoint
from torch.distributed.checkpoint.state_dict import get_state_dict, set_state_dict
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import fully_shard
from torch.nn.functional import mse_loss

from report import DATA, await_strike, new_model, report

dist.init_process_group("gloo")
model = fully_shard(new_model(), mesh=init_device_mesh("cpu", (dist.get_world_size(),)))
optimizer = torch.optim.SGD(model.parameters(), 0.05, momentum=0.9)


def state():
    return dict(zip(("model", "optimizer"), get_state_dict(model, optimizer), strict=True))


if first := max((int(path.parent.name) for path in Path().glob("saved/*/.metadata")), default=0):
    checkpoint.load(loaded := state(), checkpoint_id=f"saved/{first}")
    set_state_dict(model, optimizer, model_state_dict=loaded["model"], optim_state_dict=loaded["optimizer"])
for step in range(first, 10):
    await_strike(step)
    inputs, targets = DATA[8 * step + dist.get_rank() : 8 * step + 8 : dist.get_world_size()]
    optimizer.zero_grad()
    mse_loss(model(inputs), targets).backward()
    optimizer.step()
    if step % 2:
        checkpoint.save(state(), checkpoint_id=f"saved/{step + 1}")
report(torch.cat([weight.full_tensor().flatten() for weight in model.parameters()]).tolist())
dist.destroy_process_group()
