"""ZeRO's three stages, each with clipping, loader workers, saving, resuming and evaluation."""

import deepspeed
import torch
import torch.distributed as dist
from torch.nn.functional import mse_loss

from report import DATA, POINTS, new_model, record


def new_engine(stage):
    model = new_model()
    zero = {"stage": stage, "reduce_bucket_size": 1000, "allgather_bucket_size": 1000, "stage3_prefetch_bucket_size": 1000}
    zero["stage3_param_persistence_threshold"] = 0
    config = {"train_micro_batch_size_per_gpu": 8, "gradient_accumulation_steps": 2, "gradient_clipping": 1.0, "zero_optimization": zero}
    return deepspeed.initialize(model=model, optimizer=torch.optim.Adam(model.parameters(), 0.01), config=config)[0]


def train(engine):
    sampler = torch.utils.data.DistributedSampler(DATA, shuffle=False)
    for inputs, targets in torch.utils.data.DataLoader(DATA, 8, sampler=sampler, num_workers=1):
        engine.backward(loss := mse_loss(engine(inputs), targets))
        engine.step()
        record(loss.item())


for stage in (1, 2, 3):
    train(engine := new_engine(stage))
    engine.save_checkpoint(f"stage{stage}")
    (engine := new_engine(stage)).load_checkpoint(f"stage{stage}")
    train(engine)
    engine.eval()
    with torch.no_grad():
        record(engine.global_steps, engine.world_size, engine(POINTS[:4]).flatten().tolist())
dist.barrier()
dist.destroy_process_group()
