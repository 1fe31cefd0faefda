"""The entry point that runs at the end of ``import torch``, in every program."""

import warnings


def autoload() -> None:
    """Loads no library, and raises nothing: that would break torch for programs that never ask for ringd."""
    try:
        import torch.distributed

        if torch.distributed.is_available():
            from ringd._torch.register import register

            register()
    except Exception as error:
        warnings.warn(f"cannot register the ringd backend with this torch: {error!r}", stacklevel=2)
