"""One process's way from a trial of its jaxlib to a CPU client whose collectives are ringd's."""

import atexit
import contextlib
import ctypes
import os
import sys
from collections.abc import Callable
from pathlib import Path
from typing import Any

from jax._src import config, xla_bridge
from jax._src.lib import _jax, xla_client

from . import rewrite

# As in ringd.h.
_INT32 = 8

# Two devices of this process sum a float16. That needs the rewriting, and has the library find a clique.
_TRIAL = """
func.func @main() -> tensor<f16> {
  %id = stablehlo.replica_id : tensor<ui32>
  %own = stablehlo.convert %id : (tensor<ui32>) -> tensor<f16>
  %sum = "stablehlo.all_reduce"(%own) ({
    ^bb0(%a: tensor<f16>, %b: tensor<f16>):
      %c = stablehlo.add %a, %b : tensor<f16>
      stablehlo.return %c : tensor<f16>
  }) {replica_groups = dense<[[0, 1]]> : tensor<1x2xi64>} : (tensor<f16>) -> tensor<f16>
  return %sum : tensor<f16>
}"""


class Carrier:
    """``try_out`` and ``connect`` return an objection, or None."""

    def __init__(self, processes: int) -> None:
        self._processes = processes
        self._group = ctypes.c_void_p()

    def try_out(self) -> str | None:
        if config.cpu_collectives_implementation.value not in ("gloo", "mpi") or "MPITRAMPOLINE_LIB" in os.environ:
            return "it has chosen others than Gloo's"
        if (devices := _count_devices()) != 1:
            return f"it has {devices} CPU devices in a process, and ringd serves one"
        try:
            self._path = Path(os.fsdecode(ctypes.c_char_p.in_dll(ctypes.CDLL(None), "MPITRAMPOLINE_LIB").value or b"absent"))
            self._trampoline = ctypes.CDLL(str(self._path), os.RTLD_NOLOAD)
        except (ValueError, OSError):
            return "it was not started by ringd run --replace-backend, or has lost its LD_PRELOAD"
        if (ranks := os.environ.get("RINGD_TASK_SIZE")) != str(self._processes):
            return f"JAX has {self._processes} processes, and the launcher {ranks}"
        if not rewrite.is_possible():
            return "ringd needs jaxlib 0.10 or later"
        rewrite.begin()
        return None if self._passes_trial() else "ringd cannot work with this jaxlib"

    def _passes_trial(self) -> bool:
        client = xla_client.make_cpu_client(asynchronous=False, collectives=_jax.make_mpi_collectives(), num_devices=2)
        options = xla_client.CompileOptions()
        options.num_replicas = 2
        program = client.compile_and_load(_TRIAL, xla_client.DeviceList(tuple(client.devices())), options)
        try:
            for result in program.execute_sharded([]).disassemble_into_single_device_arrays()[0]:
                result.block_until_ready()
        except Exception as error:
            return "ringd: this is only a trial" in str(error) and self._trampoline.ringd_jax_trials_passed() > 0
        return False

    def connect(self) -> str | None:
        self._library = ctypes.CDLL(str(self._path.with_name("libringd.so.1")))
        return self._failure(self._library.ringd_connect(ctypes.byref(self._group), None, None))

    def _failure(self, status: int) -> str | None:
        self._library.ringd_last_error.restype = ctypes.POINTER(ctypes.c_char_p)
        return self._library.ringd_last_error()[1].decode(errors="replace") if status else None

    def withdraw(self) -> None:
        rewrite.end()
        if self._group:
            self._library.ringd_comm_close(self._group)

    def serve(self, stock: Callable[..., Any]) -> Any:
        client = stock(_jax.make_mpi_collectives())
        # JAX's numbers for the processes need not be the launcher's.
        own, devices = ctypes.c_int(client.local_devices()[0].id), (ctypes.c_int * self._processes)()
        status = self._library.ringd_all_gather(ctypes.byref(own), devices, ctypes.c_size_t(1), _INT32, self._group, None)
        if status or not self._trampoline.ringd_jax_serve(ctypes.c_void_p(self._library._handle), self._group, devices, len(devices)):
            raise RuntimeError(f"ringd: {self._failure(status) or 'no memory is left'}")
        self._library.ringd_private_stand_in(self._group, b"JAX's Gloo")
        atexit.register(self._leave_on_error)
        _share_stacks(self._path.parent)
        return client

    def _leave_on_error(self) -> None:
        """JAX would keep this process for minutes, while the others wait for its next call."""
        if (error := getattr(sys, "last_value", None)) is not None:
            self._library.ringd_comm_abort(self._group, f"it ended with {type(error).__name__}".encode())


def _count_devices() -> int:
    """There are three ways to ask for more than one, and a client knows them all."""
    asked = xla_bridge.num_cpu_devices.value
    return int(xla_client.make_cpu_client(asynchronous=False, num_devices=asked if asked >= 0 else None).device_count())


def _share_stacks(folder: Path) -> None:
    """The package ringd, if this Python has it, lets a hang show the program's line, and a restart its exception."""
    with contextlib.suppress(ImportError, OSError):
        from ringd import _library, _stacks

        if _library.library_path().parent.samefile(folder):
            _stacks.share()
