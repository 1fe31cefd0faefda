"""Saves about half of the time. It has no dropout, since a rank that is killed before it saves its generator resumes with another."""

import os

import torch
from transformers import GPT2Config, GPT2LMHeadModel, Trainer, TrainerCallback, TrainingArguments, set_seed
from transformers.trainer_utils import get_last_checkpoint

from report import digest, note_step, report


class Steps(TrainerCallback):
    def on_step_end(self, args, state, control, **_):
        note_step(state.global_step)


rows = torch.randint(4096, (200, 8), generator=torch.Generator().manual_seed(0))
arguments = TrainingArguments(
    "saved", use_cpu=True, max_steps=120, per_device_train_batch_size=2, save_steps=2, save_total_limit=3, report_to=[], disable_tqdm=True
)
set_seed(0)
sizes = {"vocab_size": 4096, "n_positions": 8, "n_embd": 256, "n_layer": 1, "n_head": 2, "bos_token_id": 0, "eos_token_id": 0}
model = GPT2LMHeadModel(GPT2Config(**sizes, resid_pdrop=0.0, embd_pdrop=0.0, attn_pdrop=0.0))
trainer = Trainer(model, arguments, train_dataset=[{"input_ids": row, "labels": row} for row in rows], callbacks=[Steps()])
trainer.train(resume_from_checkpoint=get_last_checkpoint("saved") if os.path.isdir("saved") else None)
report(digest(model))
