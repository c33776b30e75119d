"""Run one kernel on several threads, in a way that survives `fork` and concurrent callers.

An executor's futures would cost as much as a small model's update.
"""

import os
import threading
from collections.abc import Callable
from contextlib import suppress
from functools import cache
from queue import SimpleQueue
from typing import Any


@cache
def _inbox(helper: int) -> SimpleQueue[Any]:
    """Start a helper thread, and return where it takes its jobs from."""
    jobs: SimpleQueue[Any] = SimpleQueue()
    threading.Thread(target=_serve, args=[jobs], name=f"optfactory-{helper}", daemon=True).start()
    return jobs


if hasattr(os, "register_at_fork"):
    os.register_at_fork(after_in_child=_inbox.cache_clear)


def _serve(jobs: SimpleQueue[Any]) -> None:
    while True:
        claim, kernel, arguments = jobs.get()
        if claim.acquire(blocking=False):
            kernel(*arguments)
            claim.release()


def run(kernel: Callable[..., None], arguments: list[tuple[int, ...]]) -> None:
    """Call the kernel here with the first arguments, and on a helper with each of the others.

    Each call takes chunks until none are left. A helper that starts late, because the
    framework's own threads are still spinning, therefore delays nothing.
    """
    claims = [threading.RLock() for _ in arguments[1:]]
    try:
        with suppress(RuntimeError):  # No thread can start while the interpreter shuts down.
            for helper, claim in enumerate(claims):
                _inbox(helper).put((claim, kernel, arguments[helper + 1]))
        kernel(*arguments[0])
    finally:
        # Taking a claim waits for its helper, or keeps it from starting. The arrays must outlive
        # every helper, even if Ctrl-C or another signal's handler raises meanwhile.
        interrupt = None
        while claims:
            try:
                claims[-1].acquire()
                claims.pop()
            except BaseException as error:
                interrupt = error
        if interrupt:
            raise interrupt
