"""The store of a job that met without one."""

import contextlib
import ctypes
import hashlib
import json
import os
import secrets
import socket
import tempfile
import threading
from collections.abc import Callable
from datetime import timedelta
from pathlib import Path
from typing import Any

import torch.distributed as dist

from ringd import _library
from ringd._errors import Error
from ringd._handle import Handle

_ADDRESS_BYTES = 4096


def machine() -> str:
    """Is equal for processes that can share a daemon's socket."""
    try:
        return Path("/proc/sys/kernel/random/boot_id").read_text().strip() + os.readlink("/proc/self/ns/net") + socket.gethostname()
    except OSError:
        return socket.gethostname()


def _free_port() -> int:
    with socket.socket() as probe:
        probe.bind(("", 0))
        return int(probe.getsockname()[1])


class SpareStore(dist.Store):
    """ringd needs no store, but a later Gloo or NCCL group does. This one connects when it is first used.

    On one machine it is a file, so that the job opens no port. Otherwise rank 0 serves it.
    """

    def __init__(self, handle: Handle, timeout: timedelta) -> None:
        super().__init__()
        self._timeout = timeout
        self._lock = threading.Lock()
        self._store: dist.Store | None = None
        self._path, self._host, self._port = "", "", 0
        # What the ranks have learnt on the way: a host and a free port for MASTER_ADDR, and this rank's place on its machine.
        self.master: tuple[str, int] | None = None
        self.local_place: tuple[int | None, int | None] = None, None
        if handle.elastic:
            return
        mine = hashlib.sha256(machine().encode()).digest()[:16] + hashlib.sha256(tempfile.gettempdir().encode()).digest()[:16]
        gathered = ctypes.create_string_buffer(len(mine) * handle.size)
        handle.call("all_gather", mine, gathered, len(mine), _library.UINT8)
        everyone = gathered.raw
        local_ranks = [rank for rank in range(handle.size) if everyone.startswith(mine[:16], rank * len(mine))]
        self.local_place = local_ranks.index(handle.rank), len(local_ranks)
        address = ctypes.create_string_buffer(_ADDRESS_BYTES)
        if handle.rank == 0:
            address.value = json.dumps([*self._offer(everyone == mine * handle.size), _free_port()]).encode()
        handle.call("broadcast", address, _ADDRESS_BYTES, _library.UINT8, 0)
        self._path, self._host, self._port, master_port = json.loads(address.value)
        self.master = self._host or "127.0.0.1", master_port
        self._handle = handle

    def _offer(self, one_machine: bool) -> tuple[str, str, int]:
        if one_machine:
            return os.path.join(tempfile.gettempdir(), f"ringd-store-{secrets.token_hex(16)}"), "", 0
        server = dist.TCPStore("localhost", 0, is_master=True, timeout=self._timeout, wait_for_workers=False)
        self._store = server
        return "", socket.gethostname(), server.port

    def _connected(self) -> dist.Store:
        with self._lock:
            if self._store is None:
                self._store = self._connect()
            return self._store

    def _connect(self) -> dist.Store:
        if self._host:
            return dist.TCPStore(self._host, self._port, timeout=self._timeout)
        if not self._path:
            raise Error("an elastic job has no torch store, since any rank may be lost; make its groups with the ringd backend")
        os.close(os.open(self._path, os.O_CREAT | os.O_RDWR | os.O_NOFOLLOW, 0o600))
        store = dist.FileStore(self._path)
        store.set_timeout(self._timeout)
        store.add("ringd/users", 1)
        self._handle.after_close.append(lambda: self._leave(store))
        return store

    def _leave(self, store: dist.Store) -> None:
        with contextlib.suppress(OSError, RuntimeError):  # someone has cleaned the folder
            if store.add("ringd/users", -1) == 0:
                os.unlink(self._path)

    def clone(self) -> dist.Store:
        return self._connected().clone()

    def has_extended_api(self) -> bool:
        return False


def _forward(name: str) -> Callable[..., Any]:
    return lambda self, *arguments: getattr(self._connected(), name)(*arguments)


for _name in ("set", "get", "add", "compare_set", "delete_key", "num_keys", "check", "wait", "append", "multi_get", "multi_set"):
    setattr(SpareStore, _name, _forward(_name))
