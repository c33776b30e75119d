"""Run one kernel on several threads, in a way that survives `fork` and concurrent callers."""

import os
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from functools import cache
from typing import Any


@cache
def _executor() -> ThreadPoolExecutor:
    return ThreadPoolExecutor(os.cpu_count(), thread_name_prefix="optfactory")


if hasattr(os, "register_at_fork"):
    os.register_at_fork(after_in_child=_executor.cache_clear)


def run(kernel: Callable[..., None], arguments: tuple[Any, ...], threads: int) -> None:
    """Call the kernel here and on `threads - 1` helpers.

    Each call claims chunks until none are left. A helper that starts late, because the
    framework's own threads are still spinning, therefore delays nothing.
    """
    helpers = []
    try:
        with suppress(RuntimeError):  # No thread can start while the interpreter shuts down.
            for _ in range(threads - 1):
                helpers.append(_executor().submit(kernel, *arguments))
        kernel(*arguments)
    finally:
        # The arrays must outlive every helper, even if Ctrl-C arrives meanwhile.
        interrupt = None
        for helper in helpers:
            while not (helper.cancel() or helper.done()):
                try:
                    helper.exception()
                except KeyboardInterrupt as error:
                    interrupt = error
        if interrupt:
            raise interrupt
