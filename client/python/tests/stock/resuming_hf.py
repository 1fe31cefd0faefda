import os

import torch
from transformers import GPT2Config, GPT2LMHeadModel, Trainer, TrainerCallback, TrainingArguments, set_seed
from transformers.trainer_utils import get_last_checkpoint

from report import await_strike, report


class Strikes(TrainerCallback):
    def on_step_begin(self, args, state, control, **_):
        await_strike(state.global_step)


rows = torch.randint(16, (101, 8), generator=torch.Generator().manual_seed(0)).sort().values
arguments = TrainingArguments(
    "saved", use_cpu=True, max_steps=10, per_device_train_batch_size=4, learning_rate=1e-2, save_steps=2, report_to=[], disable_tqdm=True
)
set_seed(0)
model = GPT2LMHeadModel(GPT2Config(vocab_size=16, n_positions=8, n_embd=16, n_layer=1, n_head=2, bos_token_id=0, eos_token_id=0))
trainer = Trainer(model, arguments, train_dataset=[{"input_ids": row, "labels": row} for row in rows], callbacks=[Strikes()])
trainer.train(resume_from_checkpoint=get_last_checkpoint("saved") if os.path.isdir("saved") else None)
report(torch.nn.utils.parameters_to_vector(model.parameters()).tolist())
