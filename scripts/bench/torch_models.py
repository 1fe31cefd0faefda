"""Times a stock DDP step of a real model on real text: on Gloo, on ringd in each of its modes, and with no communication."""

import copy
import itertools
import sys
from collections.abc import Iterator

import torch
import torch.distributed as dist
from torch import nn
from torch.distributed.algorithms.ddp_comm_hooks.debugging_hooks import noop_hook
from torch.nn.parallel import DistributedDataParallel
from transformers import AutoModelForCausalLM, AutoModelForSequenceClassification, AutoTokenizer

from torch_race import TEXT, Step, group_for_each_mode, race

SEQUENCES, TOKENS = 2, 64


def batches(folder: str, is_causal: bool) -> Iterator[dict[str, torch.Tensor]]:
    tokens = torch.tensor(AutoTokenizer.from_pretrained(folder)(TEXT[:100_000], verbose=False)["input_ids"])
    whole = tokens[: len(tokens) // (SEQUENCES * TOKENS) * SEQUENCES * TOKENS].view(-1, SEQUENCES, TOKENS)
    for batch in itertools.cycle(whole[dist.get_rank() :: dist.get_world_size()]):
        yield {"input_ids": batch, "labels": batch if is_causal else batch[:, 0] % 2}


def training_step(original: nn.Module, group: dist.ProcessGroup | None, data: Iterator[dict[str, torch.Tensor]]) -> Step:
    """All contenders train the same weights, since four ranks have no room for a copy each."""
    model = copy.deepcopy(original, {id(weight): nn.Parameter(weight.data) for weight in original.parameters()})
    wrapped = DistributedDataParallel(model, process_group=group, init_sync=False)
    if group is None:
        wrapped.register_comm_hook(None, noop_hook)
    optimizer = torch.optim.SGD(model.parameters(), lr=1e-5)

    def step() -> None:
        wrapped(**next(data)).loss.backward()
        optimizer.step()
        optimizer.zero_grad()

    return step


def main(name: str, folder: str, rounds: str, *modes: str) -> None:
    torch.set_num_threads(1)
    dist.init_process_group("ringd")
    # A language model's embedding is also its last layer, so all its gradients are dense. A classifier's has few rows that are not zero.
    is_causal = "gpt" in name
    model = (AutoModelForCausalLM if is_causal else AutoModelForSequenceClassification).from_pretrained(folder).train()
    groups, data = {**group_for_each_mode(modes), "No communication": None}, batches(folder, is_causal)
    race({f"{name}/{mode}": training_step(model, group, data) for mode, group in groups.items()}, batches=int(rounds))
    dist.destroy_process_group()


if __name__ == "__main__":
    main(*sys.argv[1:])
