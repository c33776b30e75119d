"""Get a kernel ready before anything is changed: from Numba's cache, or by compiling it."""

import logging
import threading
from typing import Any

from numba.core.compiler_lock import global_compiler_lock
from numba.core.runtime.nrt import rtsys

from optfactory.engines.cache import load_module

PATIENCE_SECONDS = 2.0


def compiled(source: str, arguments: tuple[Any, ...]) -> Any:
    """Return Numba's result of compiling the source's `kernel` for arguments of these types."""
    kernel = load_module(source).kernel
    with global_compiler_lock:
        if not kernel.overloads and not _load_cached(kernel, arguments):
            message = "optfactory is compiling an optimizer kernel. Later runs will reuse it."
            notice = threading.Timer(
                PATIENCE_SECONDS, logging.getLogger("optfactory").warning, [message]
            )
            notice.start()
            try:
                kernel.compile(arguments)
            finally:
                notice.cancel()
    return kernel.overloads[arguments]


def _load_cached(kernel: Any, arguments: tuple[Any, ...]) -> bool:
    """Numba's own lookup first imports its whole compiler, which triples a warm start."""
    try:
        rtsys.initialize(kernel.targetctx)
        if found := kernel._cache._load_overload(arguments, kernel.targetctx):
            kernel.add_overload(found)
    except Exception:  # A damaged entry, which Numba would fail on too. This forgets it.
        kernel.recompile()
    return bool(kernel.overloads)
