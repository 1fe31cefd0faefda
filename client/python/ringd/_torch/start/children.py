"""Tells a rank from the processes that it starts, which inherit its settings and are no part of the job."""

import contextlib
import multiprocessing
import os
import sys
from pathlib import Path

# The pid and session of a process that has made a default group. Until it has, its children may be the job's real ranks.
_MEMBER = "RINGD_TASK_MEMBER"


def become_member() -> None:
    os.environ[_MEMBER] = f"{os.getpid()} {_session()}"


def _session() -> str:
    return f"{os.getsid(0)}@{os.uname().nodename}"


def is_child() -> bool:
    """The variable alone would also take in a job that a rank has submitted."""
    (member, _, session), ancestor = os.environ.get(_MEMBER, "").partition(" "), str(os.getppid())
    if not member or member == str(os.getpid()):
        return False
    # A shell's background command has lost its parents.
    if session == _session():
        return True
    with contextlib.suppress(OSError):
        while ancestor not in (member, "0"):
            ancestor = Path(f"/proc/{ancestor}/stat").read_bytes().rpartition(b")")[2].split()[1].decode()
    return ancestor == member


def is_worker() -> bool:
    """Says whether multiprocessing has started this process, which it tells only after the program's imports."""
    return multiprocessing.parent_process() is not None or any(word.startswith("from multiprocessing.") for word in sys.orig_argv)
