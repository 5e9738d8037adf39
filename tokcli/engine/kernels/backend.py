"""The choice between the compiled kernels and their Python definitions."""

import os
from functools import cache
from typing import TYPE_CHECKING

from tokcli.core.errors import UsageError, require_choice

__all__ = ["HOW_TO_GET_NATIVE", "backend_name", "is_native", "native"]

INTERFACE_VERSION = 16
HOW_TO_GET_NATIVE = "install a C++ compiler, then reinstall tokcli with pip's --no-cache-dir --force-reinstall"

if TYPE_CHECKING:
    from tokcli.engine.kernels import _native as native
else:
    try:
        from tokcli.engine.kernels import _native as native
    except ImportError:
        native = None


def is_forced() -> bool:
    return bool(os.environ.get("TOKCLI_BACKEND"))


@cache
def is_native() -> bool:
    # A module left from another version of tokcli counts as absent.
    is_usable = getattr(native, "INTERFACE_VERSION", None) == INTERFACE_VERSION
    if not is_forced():
        return is_usable
    wanted = os.environ["TOKCLI_BACKEND"]
    require_choice("TOKCLI_BACKEND", wanted, ("native", "python"))
    if wanted == "native" and not is_usable:
        raise UsageError(f"TOKCLI_BACKEND is native, but the kernels are not built; {HOW_TO_GET_NATIVE}")
    return wanted == "native"


def backend_name() -> str:
    return "native" if is_native() else "python"
