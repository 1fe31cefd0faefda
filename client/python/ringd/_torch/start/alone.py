"""Warns of a job whose ranks each work alone, which looks like success."""

import atexit
import os
import sys

from ringd import _log

# Keeps the helpers that a rank starts quiet: loader workers, torch's compilers.
_EXPECTED_BY = "RINGD_TASK_TORCH_PID"


def expect_group() -> None:
    if os.environ.get("RANK") == "0" and _EXPECTED_BY not in os.environ:
        os.environ[_EXPECTED_BY] = str(os.getpid())
        atexit.register(_warn_of_no_group, os.environ["WORLD_SIZE"])


def note_group() -> None:
    atexit.unregister(_warn_of_no_group)


def _warn_of_no_group(size: str) -> None:
    main = getattr(getattr(sys.modules["__main__"], "__spec__", None), "name", None)
    is_torchrun = main == "torch.distributed.run" or "torch.distributed.run" in sys.modules
    if os.environ.get(_EXPECTED_BY) == str(os.getpid()) and not is_torchrun and not hasattr(sys, "last_value"):
        _log.write(
            "warn",
            f"this is rank 0 of {size}, but it never called init_process_group. Unless it started the real ranks itself, "
            f"the job ran as {size} separate copies: turn on the framework's distributed mode",
        )


def check_size(size: int, launched: int) -> None:
    if size < launched:
        _log.write(
            "warn",
            f"the launcher started {launched} ranks, but the default process group has only {size}, so they train apart. "
            "Give the framework the launcher's numbers of nodes and ranks",
        )


def check_accelerate(size: int) -> None:
    """accelerate, and transformers through it, decide once whether they are distributed."""
    state = getattr(getattr(sys.modules.get("accelerate.state"), "PartialState", None), "_shared_state", {})
    if size > 1 and state.get("distributed_type") == "NO":
        _log.write(
            "warn",
            f"accelerate was set up before this group of {size} ranks, and will train each alone. Call init_process_group "
            "before you make an Accelerator or TrainingArguments, or set RINGD_REPLACE_BACKEND=1",
        )
