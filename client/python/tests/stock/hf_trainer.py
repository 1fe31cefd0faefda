"""transformers' Trainer, with callbacks, workers, evaluation, saving and resuming. With the argument "named", it asks for ringd."""

import sys

import torch
import torch.distributed as dist
from transformers import EarlyStoppingCallback, GPT2Config, GPT2LMHeadModel, Trainer, TrainerCallback, TrainingArguments, set_seed

from report import record

if "named" in sys.argv:
    dist.init_process_group("ringd")

rows = torch.randint(16, (101, 8), generator=torch.Generator().manual_seed(0)).sort().values
data = [{"input_ids": row, "labels": row} for row in rows]
sizes = {"vocab_size": 16, "n_positions": 8, "n_embd": 16, "n_layer": 1, "n_head": 2, "bos_token_id": 0, "eos_token_id": 0}


class Recorder(TrainerCallback):
    def on_log(self, args, state, control, logs, **_):
        record(state.global_step, {name: value for name, value in logs.items() if name.endswith(("loss", "rows", "norm"))})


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
        logging_steps=2,
        load_best_model_at_end=True,
        dataloader_num_workers=1,
        report_to=[],
        disable_tqdm=True,
    )
    set_seed(0)
    model = GPT2LMHeadModel(GPT2Config(**sizes, resid_pdrop=0, embd_pdrop=0, attn_pdrop=0))
    trainer = Trainer(model, arguments, train_dataset=data, eval_dataset=data[:23], compute_metrics=lambda p: {"rows": len(p.label_ids)})
    trainer.add_callback(Recorder())
    trainer.add_callback(EarlyStoppingCallback(3))
    with arguments.main_process_first(local=False):
        record(arguments.world_size, arguments.local_process_index, arguments.parallel_mode)
    trainer.train(resume_from_checkpoint=checkpoint)
    record(trainer.predict(data[:7]).metrics["test_loss"], trainer.state.best_model_checkpoint)
    trainer.save_model("final")
    trainer.accelerator.wait_for_everyone()


train(None)
train("out/checkpoint-4")
dist.destroy_process_group()
