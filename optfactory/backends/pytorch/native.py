"""What the kernels take from LibTorch's stable C interface: tensors' layouts, and its threads.

Uses private interfaces: where a tensor keeps its C handle and dispatch keys. Both are found by
probing a tensor, and checked on first use.
"""

import ctypes
import os
from collections.abc import Callable, Sequence
from functools import cache, partial
from importlib import import_module
from pathlib import Path
from typing import Any

import torch
from torch import Tensor

from optfactory.engines.in_place.library import Watch
from optfactory.engines.in_place.watch import works

_QUERIES = "dtype device_index dim sizes strides storage_offset storage_size data_ptr".split()
_ASK = {name: f"ask(given[{index}], tensor)" for index, name in enumerate(_QUERIES, 2)}

# The dispatch keys come first. They tell of a sparse layout, another device or a pending
# negation, and some of those would make the queries fail.
_READER = """\
tensor = fields + given[0]
same int64s(int64s(tensor)[0] + given[1])[0]
same {dtype}
same {device_index}
ndim, sizes, strides, size = {dim}, int64s({sizes}), int64s({strides}), 1
same ndim
for axis in range(ndim):
    same sizes[axis]
    same strides[axis]
    size *= sizes[axis]
addresses[k] = {data_ptr}
if size and (not addresses[k] or ({storage_offset} + size) * itemsizes[k] > {storage_size}):
    return k
""".format(**_ASK)

_IMPORTER = os.getpid()
_FORKED_WITHOUT_EXEC = 0x40


def _function(name: str) -> Any:
    # On Windows a library does not answer for those that it depends on.
    path = Path(torch.__file__).parent / "lib/torch_cpu.dll" if os.name == "nt" else None
    return getattr(ctypes.CDLL(str(path or torch._C.__file__)), name)


def _offset(word: int, address: int, size: int) -> int:
    return 8 * list((ctypes.c_uint64 * (size // 8)).from_address(address)).index(word)


@cache
def compiled_watch() -> Callable[[Sequence[Tensor]], Watch] | None:
    """A `Library.watch`. None if Numba cannot run, or PyTorch is too old or laid out otherwise."""
    try:
        watch = import_module("optfactory.engines.in_place.cpu.watching").CompiledWatch
        probe: Any = torch.zeros(1, device="cpu")
        handle = _offset(probe._cdata, id(probe) + object.__basicsize__, 16)
        keys = _offset(torch._C._dispatch_keys(probe).raw_repr(), probe._cdata, 192)
        queries = [_function(f"aoti_torch_get_{name}") for name in _QUERIES]
        addresses = [ctypes.cast(query, ctypes.c_void_p).value for query in queries]
        make = partial(watch, _READER, given=[handle, keys, *addresses])
        first, second = torch.zeros(2, 2, 2, dtype=torch.float32, device="cpu")
        freed = first.clone()
        freed.untyped_storage().resize_(0)
        changed = [second[:1], second.T, second.view(torch.int32), torch._neg_view(second), freed]
        return make if works(make([first]), second, second.data_ptr(), changed) else None
    except Exception:  # Numba can fail in many ways.
        return None


@cache
def parallel_for(process: int) -> Callable[..., Any] | None:
    """As `Library.parallel_for`. In a forked child, OpenMP would wait for its parent's threads."""
    status = Path("/proc/self/stat")
    flags = int(status.read_bytes().rpartition(b")")[2].split()[6]) if status.exists() else 0
    if process != _IMPORTER or flags & _FORKED_WITHOUT_EXEC:
        return None
    try:
        function = _function("torch_parallel_for")
    except (AttributeError, OSError):  # It came with PyTorch 2.10.
        return None
    function.argtypes = [*[ctypes.c_int64] * 3, ctypes.c_void_p, ctypes.c_void_p]
    return function  # type: ignore[no-any-return]
