"""The store of a job that met without one."""

import contextlib
import ctypes
import hashlib
import json
import os
import secrets
import socket
import struct
import tempfile
import threading
from collections.abc import Callable
from datetime import timedelta
from pathlib import Path
from typing import Any, NamedTuple

import torch.distributed as dist

from ringd import _library
from ringd._errors import Error
from ringd._handle import Handle

_ADDRESS_BYTES = 4096
# What a rank tells the others: digests of its machine and its temporary folder, its host, and a free port.
_RECORD = struct.Struct("16s16s64sH")


def machine() -> str:
    """Is equal for processes that can share a daemon's socket."""
    try:
        return Path("/proc/sys/kernel/random/boot_id").read_text().strip() + os.readlink("/proc/self/ns/net") + socket.gethostname()
    except OSError:
        return socket.gethostname()


def _free_port(wanted: int = 0) -> int:
    """Returns zero if the wanted one is taken."""
    with contextlib.suppress(OSError), socket.create_server(("", wanted)) as probe:
        return int(probe.getsockname()[1])
    return 0


class Machines(NamedTuple):
    """Where the ranks run. ``share_files`` says that they have one machine and one temporary folder."""

    local_rank: int
    local_size: int
    share_files: bool
    first_host: str
    free_port: int


def locate(handle: Handle) -> Machines:
    digests = (hashlib.sha256(text.encode()).digest() for text in (machine(), tempfile.gettempdir()))
    mine = _RECORD.pack(*digests, socket.gethostname().encode(), _free_port() if handle.rank == 0 else 0)
    gathered = ctypes.create_string_buffer(len(mine) * handle.size)
    handle.call("all_gather", mine, gathered, len(mine), _library.UINT8)
    machines, folders, hosts, ports = zip(*_RECORD.iter_unpack(gathered.raw), strict=True)
    local_ranks = [rank for rank, theirs in enumerate(machines) if theirs == machines[handle.rank]]
    is_one = len(local_ranks) == handle.size
    host = "127.0.0.1" if is_one else hosts[0].rstrip(b"\0").decode()
    return Machines(local_ranks.index(handle.rank), len(local_ranks), is_one and len(set(folders)) == 1, host, ports[0])


class SpareStore(dist.Store):
    """ringd needs no store, but a later Gloo or NCCL group does. This one connects when it is first used.

    On one machine it is a file, so that the job opens no port. Otherwise rank 0 serves it. With ``serves_master`` it does so on
    MASTER_PORT, where a program that has asked for Gloo may look for it. An elastic job has no ``machines``, and no store.
    """

    def __init__(self, handle: Handle, timeout: timedelta, machines: Machines | None, *, serves_master: bool) -> None:
        super().__init__()
        self._handle, self._timeout = handle, timeout
        self._lock = threading.Lock()
        self._store: dist.Store | None = None
        self._path, self._host, self._port = "", "", 0
        if machines is None:
            return
        address = ctypes.create_string_buffer(_ADDRESS_BYTES)
        if handle.rank == 0:
            address.value = json.dumps(self._offer(machines, serves_master and handle.size > 1)).encode()
        handle.call("broadcast", address, _ADDRESS_BYTES, _library.UINT8, 0)
        self._path, self._host, self._port = json.loads(address.value)

    def _offer(self, machines: Machines, serves_master: bool) -> tuple[str, str, int]:
        if machines.share_files and not serves_master:
            return os.path.join(tempfile.gettempdir(), f"ringd-store-{secrets.token_hex(16)}"), "", 0
        # Another job may have the port that was made up for this one.
        port = int(os.environ["MASTER_PORT"]) if serves_master else 0
        port = port if _free_port(port) else 0
        server = dist.TCPStore("localhost", port, is_master=True, timeout=self._timeout, wait_for_workers=False, multi_tenant=bool(port))
        self._store = server
        return "", machines.first_host, server.port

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
