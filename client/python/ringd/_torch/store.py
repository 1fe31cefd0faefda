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
from typing import Any

import torch.distributed as dist

from ringd import _library
from ringd._errors import Error
from ringd._handle import Handle

_ADDRESS_BYTES = 4096


class SpareStore(dist.Store):
    """ringd needs no store, but a later Gloo or NCCL group does. This one connects when it is first used.

    On one machine it is a file, so that the job opens no port. Otherwise rank 0 serves it.
    """

    def __init__(self, handle: Handle, machine: str, timeout: timedelta) -> None:
        super().__init__()
        self._timeout = timeout
        self._lock = threading.Lock()
        self._store: dist.Store | None = None
        self._path, self._host, self._port = "", "", 0
        if handle.elastic:
            return
        mine = hashlib.sha256((machine + tempfile.gettempdir()).encode()).digest()
        everyone = ctypes.create_string_buffer(len(mine) * handle.size)
        handle.call("all_gather", mine, everyone, len(mine), _library.UINT8)
        address = ctypes.create_string_buffer(_ADDRESS_BYTES)
        if handle.rank == 0:
            address.value = json.dumps(self._offer(everyone.raw == mine * handle.size)).encode()
        handle.call("broadcast", address, _ADDRESS_BYTES, _library.UINT8, 0)
        self._path, self._host, self._port = json.loads(address.value)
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
        return self._connected().clone()  # type: ignore[attr-defined, no-any-return]

    def has_extended_api(self) -> bool:
        return False


def _forward(name: str) -> Callable[..., Any]:
    return lambda self, *arguments: getattr(self._connected(), name)(*arguments)


for _name in ("set", "get", "add", "compare_set", "delete_key", "num_keys", "check", "wait", "append", "multi_get", "multi_set"):
    setattr(SpareStore, _name, _forward(_name))
