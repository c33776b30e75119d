"""Keep compiled kernels between processes, in a private folder of checksummed files.

The cache only saves time. A file that is missing, damaged or another kernel's reads as absent.
"""

import hashlib
import linecache
import os
import sys
import tempfile
from contextlib import suppress
from pathlib import Path
from types import ModuleType

from platformdirs import user_cache_path

from optfactory.engines.in_place.notices import say_once


def _digest(text: str) -> str:
    return hashlib.sha256(text.encode()).hexdigest()[:32]


def _checksum(key: str, payload: bytes) -> bytes:
    return hashlib.sha256(key.encode() + payload).digest()


def _path(key: str) -> Path:
    """Where an entry is kept. Its code is run, so only this user may be able to write there."""
    root = Path(os.environ.get("OPTFACTORY_CACHE_DIR") or user_cache_path("optfactory"))
    folder = root.expanduser() / "kernels"
    folder.mkdir(mode=0o700, parents=True, exist_ok=True)
    status = folder.stat()
    if os.name == "posix" and (status.st_uid != os.getuid() or status.st_mode & 0o022):
        raise PermissionError(f"other users can write to {folder}")
    return folder / f"{_digest(key)}.nbc"


def read(key: str) -> bytes | None:
    """What `write` stored under this key, if all of it is still there."""
    try:
        stored = _path(key).read_bytes()
    except (OSError, RuntimeError):  # RuntimeError: there is no home folder.
        return None
    checksum, payload = stored[:32], stored[32:]
    return payload if checksum == _checksum(key, payload) else None


def write(key: str, payload: bytes) -> None:
    """Store an entry, or say why that cannot be done."""
    try:
        path = _path(key)
        handle, partial = tempfile.mkstemp(dir=path.parent)
        try:
            with open(handle, "wb") as file:
                file.write(_checksum(key, payload) + payload)
            os.replace(partial, path)
        finally:
            with suppress(OSError):
                os.remove(partial)
    except (OSError, RuntimeError) as error:
        say_once(
            f"Kernels are compiled again in every process, because they cannot be stored "
            f"({error}). Set OPTFACTORY_CACHE_DIR to a folder of your own that has room.",
            topic="cache",
        )


def load_module(source: str) -> ModuleType:
    """Return the module that this source defines. No file is involved."""
    name = f"optfactory_kernel_{_digest(source)}"
    if name not in sys.modules:
        module = ModuleType(name)
        path = module.__file__ = f"{name}.py"
        # Triton reads a kernel's source through `inspect`, which looks here.
        linecache.cache[path] = len(source), None, source.splitlines(keepends=True), path
        exec(compile(source, path, "exec"), vars(module))
        sys.modules.setdefault(name, module)
    return sys.modules[name]
