"""The torch.distributed backend. Importing this module imports no torch."""

import sys
import warnings


def autoload() -> None:
    """Runs at the end of ``import torch`` in every program, so it loads no library and raises nothing."""
    try:
        import torch.distributed

        if torch.distributed.is_available():
            from ringd._torch.register import register

            register()
    except Exception as error:
        warnings.warn(f"cannot register the ringd backend with this torch: {error!r}", stacklevel=2)


def default_group() -> object:
    """torch's default process group, if there is one."""
    return getattr(getattr(sys.modules.get("torch.distributed"), "group", None), "WORLD", None)
