import torch
import torch.distributed as dist
from torch import nn
from torch.nn.functional import mse_loss

from report import DATA, new_model, record

dist.init_process_group()
model = nn.Sequential(nn.BatchNorm1d(8), *new_model())
compiled, optimizer = torch.compile(nn.parallel.DistributedDataParallel(model)), torch.optim.SGD(model.parameters(), 0.1)
losses = []
for inputs, targets in torch.utils.data.DataLoader(DATA, 8, sampler=torch.utils.data.DistributedSampler(DATA, shuffle=False)):
    optimizer.zero_grad()
    (loss := mse_loss(compiled(inputs), targets)).backward()
    optimizer.step()
    losses.append(loss.item())
record(dist.get_backend(), losses, model[0].running_mean.tolist())
dist.destroy_process_group()
