"""Turn generated kernel source into a module, through a private folder of content-hashed files.

Numba and Triton both need a real file: one to cache machine code beside, one to read the source.
"""

import atexit
import hashlib
import os
import shutil
import sys
import tempfile
import warnings
from functools import cache
from pathlib import Path
from types import ModuleType

from platformdirs import user_cache_path

from optfactory.errors import OptFactoryWarning


@cache
def folder() -> Path:
    """The cache folder. Its files are run, so only this user may be able to write to it."""
    path = Path(os.environ.get("OPTFACTORY_CACHE_DIR") or user_cache_path("optfactory")) / "kernels"
    try:
        path.mkdir(mode=0o700, parents=True, exist_ok=True)
        status = path.stat()
        if os.name == "posix" and (status.st_uid != os.getuid() or status.st_mode & 0o022):
            raise PermissionError("other users can write to it")
        tempfile.TemporaryFile(dir=path).close()
    except OSError as error:
        warnings.warn(
            f"Kernels are compiled again in every process, because {path} cannot be used "
            f"({error}). Set OPTFACTORY_CACHE_DIR to a folder of your own.",
            OptFactoryWarning,
            stacklevel=2,
        )
        path = Path(tempfile.mkdtemp(prefix="optfactory-"))
        atexit.register(_remove, path, os.getpid())
    return path


def _remove(path: Path, owner: int) -> None:
    if os.getpid() == owner:  # A forked child must leave its parent's folder alone.
        shutil.rmtree(path, ignore_errors=True)


def load_module(source: str) -> ModuleType:
    """Return the module that this source defines."""
    name = f"optfactory_kernel_{hashlib.sha256(source.encode()).hexdigest()[:32]}"
    if name not in sys.modules:
        path = folder() / f"{name}.py"
        if not path.exists() or path.read_bytes() != source.encode():
            _write(path, source)
        module = ModuleType(name)
        module.__file__ = str(path)
        exec(compile(source, path, "exec"), vars(module))
        sys.modules.setdefault(name, module)
    return sys.modules[name]


def _write(path: Path, source: str) -> None:
    path.parent.mkdir(mode=0o700, parents=True, exist_ok=True)
    with tempfile.NamedTemporaryFile(dir=path.parent, delete=False) as file:
        file.write(source.encode())
    # Numba tells versions of a file apart by their time. This one's name already does, so a
    # fixed time keeps two processes that write it at once from discarding each other's work.
    os.utime(file.name, (1e9, 1e9))
    os.replace(file.name, path)
