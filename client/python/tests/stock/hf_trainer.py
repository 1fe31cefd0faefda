"""transformers' Trainer, which evaluates, saves and resumes. With the argument "named", the script asks for ringd itself."""

import sys

import torch
import torch.distributed as dist
from transformers import GPT2Config, GPT2LMHeadModel, Trainer, TrainingArguments, set_seed

from report import report

if "named" in sys.argv:
    dist.init_process_group("ringd")

rows = torch.randint(16, (101, 8), generator=torch.Generator().manual_seed(0)).sort().values
data = [{"input_ids": row, "labels": row} for row in rows]
sizes = {"vocab_size": 16, "n_positions": 8, "n_embd": 16, "n_layer": 1, "n_head": 2, "bos_token_id": 0, "eos_token_id": 0}


def train(checkpoint):
    arguments = TrainingArguments(
        "out",
        use_cpu=True,
        max_steps=8,
        per_device_train_batch_size=4,
        gradient_accumulation_steps=2,
        learning_rate=1e-2,
        eval_strategy="steps",
        eval_steps=4,
        save_steps=4,
        report_to=[],
        disable_tqdm=True,
    )
    set_seed(0)
    model = GPT2LMHeadModel(GPT2Config(**sizes, resid_pdrop=0, embd_pdrop=0, attn_pdrop=0))
    trainer = Trainer(model, arguments, train_dataset=data, eval_dataset=data[:23], compute_metrics=lambda p: {"rows": len(p.label_ids)})
    trainer.train(resume_from_checkpoint=checkpoint)
    metrics = trainer.evaluate()
    trainer.accelerator.wait_for_everyone()
    return [metrics["eval_loss"], metrics["eval_rows"], arguments.world_size]


report(train(None) + train("out/checkpoint-4"))
