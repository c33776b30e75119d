"""Count what a step costs on a device, with meta tensors, which take no memory."""

import itertools
import weakref

import pytest
import torch
from torch.overrides import TorchFunctionMode
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves

from optfactory.backends.pytorch import tensors


def _on_device(tree):
    with torch._C.DisableTorchFunction():
        found = [x for x in tree_leaves(tree) if torch.is_tensor(x) and x.is_meta]
    return list({id(x): x for x in found}.values())


class AsCuda(TorchFunctionMode):
    """Meta tensors say that they are on a GPU, and have memory there."""

    answers = {"device": torch.device("cuda:0"), "is_cuda": True, "is_meta": False}
    addresses = itertools.count(2**40, 2**36)

    def __torch_function__(self, function, types, args=(), kwargs=None):
        name = getattr(getattr(function, "__self__", None), "__name__", function.__name__)
        if _on_device(args[:1]):
            if name in self.answers:
                return self.answers[name]
            if name == "data_ptr":
                return vars(args[0]).setdefault("address", next(self.addresses))
            if name == "tolist":
                return args[0].cpu().tolist()

        def real(x):
            return torch.device("meta") if isinstance(x, torch.device) and x.type == "cuda" else x

        return function(*map(real, args), **{key: real(x) for key, x in (kwargs or {}).items()})


class Meter(TorchDispatchMode):
    """Notes the device's calls, the bytes that they move, and the peak of new memory."""

    answer = 1.0
    """What the host finds when it reads a number."""

    def __init__(self):
        super().__init__()
        self.calls, self.product_dtypes, self._live = [], set(), {}
        self.bytes = self.peak = self.uploads = self.reads = 0

    def __torch_dispatch__(self, function, types, args=(), kwargs=None):
        name, read = function.overloadpacket.__name__, _on_device((args, kwargs))
        if read and name == "_local_scalar_dense":
            self.reads += 1
            return True if args[0].dtype == torch.bool else self.answer
        if read and name == "_to_copy" and kwargs.get("device") == torch.device("cpu"):
            self.reads += 1
            return torch.ones(args[0].shape, dtype=kwargs.get("dtype") or args[0].dtype)
        in_place = name.endswith("_")
        # Not every `_foreach` call has a meta form, and one in place makes nothing.
        skipped = read and in_place and name.startswith(("_foreach", "_fused", "_amp_foreach"))
        result = None if skipped else function(*args, **kwargs or {})
        written = _on_device(args[0] if in_place else result)
        if name.startswith("_fused"):  # It leaves the gradients, unless it unscales them.
            written = _on_device(
                [x for i, x in enumerate(args) if i != 1 or kwargs.get("grad_scale") is not None]
            )
        if function.is_view or name == "_unsafe_view" or not written:
            return result
        for storage in () if in_place else (x.untyped_storage() for x in written):
            self._live[id(storage)] = storage.nbytes()
            weakref.finalize(storage, self._live.pop, id(storage), None)
        self.peak = max(self.peak, sum(self._live.values()))
        if "copy" in name:
            read = _on_device(args[1] if in_place else args[0])
            self.uploads += not read
        if name.endswith("mm"):
            self.product_dtypes.add(result.dtype)
        if "empty" not in name:
            self.calls.append(name)
            self.bytes += sum(x.nbytes for x in (*read, *written))
        return result


def metered_step(build, shapes, dtype=torch.float32, laid_out=lambda x: x):
    """The `Meter` of the second step of `build(params)`."""
    params = [laid_out(torch.empty(x, dtype=dtype, device="meta")).requires_grad_() for x in shapes]
    for param in params:
        param.grad = torch.empty_like(param)
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(tensors, "_lacks_memory", lambda _: False)  # Else none would be stacked.
        opt = build(params)
        for _ in range(2):
            with Meter() as meter:
                opt.step()
    return meter
