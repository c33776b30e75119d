"""What the kernels take from LibTorch: tensors' layouts, and its threads.

Uses private interfaces: where a tensor keeps its C handle, and that its layout and version. Each
place is found by probing a tensor, and checked on first use.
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

# The dispatch keys come first. They tell of a sparse layout, another device or a pending negation,
# and some of those have no memory to ask for. Asking ends a copy-on-write tensor's sharing.
_READER = """\
handle = fields + {handle}
tensor = int64s(int64s(handle)[0])
same tensor[{numel} + 2]  # dispatch keys
same tensor[{numel} + 1] & 0xFFFFFFFFFF  # dtype, device
ndim, first, apart = tensor[{sizes} - 1], int64s(handle)[0] + 8 * {sizes}, {strides} - {sizes}
same ndim
if ndim > apart:
    first, apart = tensor[{sizes}], ndim
for axis in range(ndim):
    same int64s(first)[axis]
    same int64s(first)[apart + axis]
addresses[k], end = ask(given[0], handle), (tensor[{offset}] + tensor[{numel}]) * itemsizes[k]
if tensor[{numel}] and (not addresses[k] or end > int64s(tensor[{storage}])[{bytes}]):
    return k
"""
# An inference tensor has no version. The count's 32 bits are followed by padding.
_WRITER = """\
version = int64s(int64s(fields + {handle})[0])[{version}]
if version:
    take_ticket(version, 2)
"""
_ON_THE_CPU = b"\x00\xff\x01"

_IMPORTER = os.getpid()
_FORKED_WITHOUT_EXEC = 0x40


def _function(name: str) -> Any:
    # On Windows a library does not answer for those that it depends on.
    path = Path(torch.__file__).parent / "lib/torch_cpu.dll" if os.name == "nt" else None
    return getattr(ctypes.CDLL(str(path or torch._C.__file__)), name)


def _words(address: int, count: int) -> list[int]:
    return list((ctypes.c_uint64 * count).from_address(address))


@torch.inference_mode(False)
def _places() -> dict[str, int]:
    """Where a tensor's fields are, in words. It raises if one is not found."""
    memory = torch.zeros(1009, dtype=torch.float32, device="cpu")
    probe: Any = memory.as_strided((11, 13), (17, 19), 23).data
    tensor, storage = probe._cdata, probe.untyped_storage()._cdata
    known = {"sizes": 11, "strides": 17, "offset": 23, "numel": 11 * 13, "storage": storage}
    words = _words(tensor, 22)
    places = {name: words.index(word) for name, word in known.items()}
    device = ctypes.string_at(tensor + 8 * places["numel"] + 10, 3)
    if (device, words[places["sizes"] - 1]) != (_ON_THE_CPU, 2):
        raise ValueError("The device or the number of axes is elsewhere.")
    # Only the pointer to the version is shared with a detached tensor, and not with `data`.
    twin, other = probe.detach(), probe.data
    shared, apart = (_words(x._cdata, places["sizes"]) for x in (twin, other))
    pointers = range(places["storage"], places["sizes"] - 1)
    (version,) = (at for at in pointers if words[at] == shared[at] != apart[at])
    probe.add_(0)
    if _words(words[version], 3)[2] & 0xFFFFFFFF != 1:
        raise ValueError("The version is elsewhere.")
    return places | {
        "handle": 8 * _words(id(probe) + object.__basicsize__, 2).index(tensor),
        "bytes": _words(storage, 8).index(4 * 1009),
        "version": version,
    }


@cache
def compiled_watch() -> Callable[[Sequence[Tensor]], Watch] | None:
    """A `Library.watch`. None if Numba cannot run, or PyTorch is too old or laid out otherwise."""
    try:
        watch = import_module("optfactory.engines.in_place.cpu.watching").CompiledWatch
        data_ptr = ctypes.cast(_function("aoti_torch_get_data_ptr"), ctypes.c_void_p).value
        places = _places()
        writer = _WRITER.format(**places)
        make = partial(watch, _READER.format(**places), given=[data_ptr], writer=writer)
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
