"""Gives ringd torch's names for its groups, such as those of a device mesh's dimensions."""

import functools
from typing import Any

from ringd._torch import private
from ringd._torch.lookup import backend_of


def label_of(group: Any) -> str:
    return "" if group.group_desc in ("undefined", "default_pg") else str(group.group_desc).removeprefix("mesh_")


@functools.cache
def follow() -> None:
    """torch describes a group only after it has made the backends, and tells none that is written in Python."""
    private.after_each_group(_label)


def _label(group: Any) -> None:
    if (backend := backend_of(group)) is not None and (label := label_of(group)):
        backend._handle.set_label(label)
