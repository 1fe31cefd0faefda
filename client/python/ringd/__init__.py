"""Collective communication for the ranks of a Slurm or MPI job.

With PyTorch, call ``torch.distributed.init_process_group("ringd")``. With NumPy, call ``ringd.connect()``.
Importing this package loads neither of them, nor the library, so a process may still fork its ranks.
"""

import importlib
import sys
from typing import TYPE_CHECKING, Any

from ringd import _notes
from ringd._autoload import autoload as _register
from ringd._errors import Error, Fault, ForkError, RemoteError
from ringd._launcher import device, unique_id
from ringd._request import Request
from ringd._scope import scope

if TYPE_CHECKING:
    from ringd._comm import Comm, connect
    from ringd._torch.carry.hook import shared_memory_hook

__all__ = [
    "Comm",
    "Error",
    "Fault",
    "ForkError",
    "RemoteError",
    "Request",
    "connect",
    "device",
    "scope",
    "shared_memory_hook",
    "unique_id",
]

_LAZY = {"Comm": "ringd._comm", "connect": "ringd._comm", "shared_memory_hook": "ringd._torch.carry.hook"}

if not TYPE_CHECKING:

    def __getattr__(name: str) -> Any:
        if name not in _LAZY:
            raise AttributeError(f"module 'ringd' has no attribute {name!r}")
        return getattr(importlib.import_module(_LAZY[name]), name)


_notes.follow_exceptions()

# A torch that is imported later finds the entry point, unless TORCH_DEVICE_BACKEND_AUTOLOAD is 0.
if "torch" in sys.modules:
    _register()
