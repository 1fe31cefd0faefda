"""Trains a small GPT-2 from one seed in each mode, on the bytes of real text, and prints its loss on text that it has not seen."""

import sys

import torch
import torch.distributed as dist
from torch.nn.parallel import DistributedDataParallel
from transformers import AutoModelForCausalLM, GPT2Config

from torch_race import TEXT, group_for_each_mode, print_figure

STEPS, STEPS_PER_POINT = 400, 25
SEQUENCES, TOKENS = 4, 64


def train(mode: str, group: dist.ProcessGroup, seed: int) -> None:
    sequences = torch.tensor(list(TEXT.encode())).unfold(0, TOKENS, TOKENS)
    held_out, seen = sequences[::64], sequences[torch.arange(len(sequences)) % 64 != 0]
    torch.manual_seed(seed)
    shape = {"vocab_size": 256, "n_positions": TOKENS, "n_embd": 128, "n_layer": 2, "n_head": 4, "bos_token_id": 0, "eos_token_id": 0}
    config = GPT2Config.from_dict(shape | {"resid_pdrop": 0.0, "embd_pdrop": 0.0, "attn_pdrop": 0.0})
    model = AutoModelForCausalLM.from_config(config)  # type: ignore[no-untyped-call]
    wrapped, optimizer = DistributedDataParallel(model, process_group=group), torch.optim.AdamW(model.parameters(), lr=2e-3)
    schedule = torch.optim.lr_scheduler.OneCycleLR(optimizer, 2e-3, total_steps=STEPS, pct_start=0.1)
    rank, size = dist.get_rank(), dist.get_world_size()
    for step, rows in enumerate(torch.randint(len(seen), (STEPS, size, SEQUENCES))[:, rank], 1):
        wrapped(seen[rows], labels=seen[rows]).loss.backward()
        optimizer.step()
        optimizer.zero_grad()
        schedule.step()
        if step % STEPS_PER_POINT == 0:
            with torch.no_grad():
                loss = model(held_out[rank::size], labels=held_out[rank::size]).loss
            dist.all_reduce(loss, dist.ReduceOp.AVG)
            if rank == 0:
                print_figure(f"seed {seed}/{mode}", step, loss.item())


def main(seed: str, *modes: str) -> None:
    torch.set_num_threads(1)
    dist.init_process_group("ringd")
    for mode, group in group_for_each_mode(modes).items():
        train(mode, group, int(seed))
    dist.destroy_process_group()


if __name__ == "__main__":
    main(*sys.argv[1:])
