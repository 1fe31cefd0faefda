"""The test scripts that accelerate ships, one after another in the same ranks, which saves importing torch for each."""

import contextlib
import os
import runpy
import sys
from unittest import mock

import torch.distributed as dist
from accelerate.state import AcceleratorState, GradientState, PartialState

# They would import it if they found it, which is slow and prints the time.
sys.modules["deepspeed"] = None

# Each script ends by destroying the group. A new one on the same port would race with the old one's store.
with (
    open(f"rank{os.environ['RANK']}.out", "w") as output,
    contextlib.redirect_stdout(output),
    mock.patch.object(PartialState, "destroy_process_group"),
):
    for name in ("test_ops", "test_sync", "test_script"):
        runpy.run_module(f"accelerate.test_utils.scripts.{name}", run_name="__main__")
        AcceleratorState._reset_state(reset_partial_state=True)
        GradientState._reset_state()
dist.barrier()
dist.destroy_process_group()
