"""Put a file in place in one step, and onto the disk, with as little waiting as that allows."""

import os
import secrets
import stat
import threading
import warnings
from collections.abc import Callable, Iterable
from contextlib import ExitStack, suppress
from typing import BinaryIO

from optfactory.errors import OptFactoryWarning, StateError

_STRETCH = 2**23
"""How many bytes the disk is handed at a time."""


def write_atomically(path: str, pieces: Iterable[memoryview], head: Callable[[], bytes]) -> None:
    """Write a new file beside `path`, put `head()` over its first bytes, and rename it.

    If that replaces a file, the new one is on the disk first. If not, nothing can be lost, and a
    thread does the waiting.
    """
    path = os.path.realpath(path)
    if (replaces := os.path.exists(path)) and not os.path.isfile(path):
        raise StateError("This is not a regular file, so it cannot be replaced by one.")
    folder, name = os.path.split(path)
    os.makedirs(folder, exist_ok=True)
    draft = os.path.join(folder, f".{name[:50]}.{secrets.token_hex(4)}.tmp")
    with ExitStack() as later:
        try:
            with open(draft, "xb") as file:
                if replaces:
                    with suppress(OSError):  # Some file systems have no permissions.
                        os.chmod(draft, stat.S_IMODE(os.stat(path).st_mode))
                _write(file, pieces, replaces)
                file.seek(0)
                file.write(head())
                file.flush()
                if replaces or os.name != "posix":  # Windows renames no file that is open.
                    os.fsync(file.fileno())
                else:
                    later.callback(os.close, written := os.dup(file.fileno()))
                    later.callback(os.fsync, written)
            if replaces and os.name == "posix":
                # Freeing the old file takes a third of the time, and waits until it is closed.
                with suppress(OSError):
                    later.callback(os.close, os.open(path, os.O_RDONLY))
            os.replace(draft, path)
        finally:
            with suppress(FileNotFoundError):
                os.remove(draft)
        if replaces:
            _sync_folder(folder)
        pending = later.pop_all()
    finisher = threading.Thread(target=_finish, args=(pending, path), name="optfactory-save")
    try:
        finisher.start()
    except RuntimeError:  # No thread can start while the interpreter shuts down.
        finisher.run()


def _write(file: BinaryIO, pieces: Iterable[memoryview], hurry: bool) -> None:
    """With `hurry`, the disk takes each stretch while the next is being copied."""
    handed = written = 0
    for piece in pieces:
        for start in range(0, len(piece), _STRETCH):
            written += file.write(piece[start : start + _STRETCH])
            if hurry and written - handed >= _STRETCH and hasattr(os, "posix_fadvise"):
                with suppress(OSError):
                    os.posix_fadvise(file.fileno(), handed, 0, os.POSIX_FADV_DONTNEED)
                handed = written


def _finish(pending: ExitStack, path: str) -> None:
    try:
        pending.close()
    except OSError as error:
        message = f"{path} may not have reached the disk: {error.strerror}."
        warnings.warn(message, OptFactoryWarning, stacklevel=1)
    _sync_folder(os.path.dirname(path))


def _sync_folder(folder: str) -> None:
    """Make a rename last, on the systems that have a way to."""
    with suppress(OSError), ExitStack() as stack:
        stack.callback(os.close, opened := os.open(folder, os.O_RDONLY))
        os.fsync(opened)
