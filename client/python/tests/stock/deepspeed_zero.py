import deepspeed
import torch
from torch.nn.functional import mse_loss

from report import DATA, new_model, report

losses = []
for stage in (1, 2, 3):
    model = new_model()
    zero = {"stage": stage, "reduce_bucket_size": 1000, "allgather_bucket_size": 1000, "stage3_prefetch_bucket_size": 1000}
    config = {"train_micro_batch_size_per_gpu": 8, "zero_optimization": zero | {"stage3_param_persistence_threshold": 0}}
    engine, *_ = deepspeed.initialize(model=model, optimizer=torch.optim.Adam(model.parameters(), 0.01), config=config)
    for inputs, targets in torch.utils.data.DataLoader(DATA, 8, sampler=torch.utils.data.DistributedSampler(DATA, shuffle=False)):
        engine.backward(loss := mse_loss(engine(inputs), targets))
        engine.step()
        losses.append(loss.item())
report(losses)
