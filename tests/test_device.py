"""The device's way of stepping, on CPU tensors."""

import os
import subprocess
import sys
from contextlib import contextmanager
from pathlib import Path

import pytest
import torch
from device_checks import *  # noqa: F403
from ranks import run_ranks
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves

from optfactory.backends.pytorch import run
from optfactory.engines.in_place.device.progress import DeviceProgress


@pytest.fixture
def device(monkeypatch):
    monkeypatch.setattr(run, "accelerator_of", lambda *_: torch.device("cpu"))
    return "cpu"


@contextmanager
def no_reads(enabled=True):
    """Fail if a tensor's value is read. The copy that nobody waits for does not arrive."""
    with pytest.MonkeyPatch.context() as patch:
        if enabled:
            patch.setattr(DeviceProgress, "poll", lambda *_: None)
            for name in "tolist item numpy __bool__ __float__ __int__ __index__".split():
                patch.setattr(torch.Tensor, name, lambda *_: pytest.fail("A value was read."))
        yield


class Graph(TorchDispatchMode):
    """Like a CUDA graph, it repeats the same calls on the same memory, and runs no Python."""

    def __init__(self):
        super().__init__()
        self._calls, self._before = [], {}

    def __torch_dispatch__(self, function, types, args=(), kwargs=None):
        for x in filter(torch.is_tensor, tree_leaves((args, kwargs))):
            if (storage := x.untyped_storage()).data_ptr() not in self._before:
                self._before[storage.data_ptr()] = storage, storage.clone()
        result = function(*args, **kwargs or {})
        if function.namespace == "aten" and not function.is_view:
            self._calls.append((function, args, kwargs or {}, result))
        return result

    def undo(self):
        """A capture computes nothing."""
        for storage, old in self._before.values():
            storage.copy_(old)

    @torch.no_grad()
    def replay(self):
        for function, args, kwargs, result in self._calls:
            again = function(*args, **kwargs)
            for old, new in zip(tree_leaves(result), tree_leaves(again), strict=True):
                if torch.is_tensor(old) and old.data_ptr() != new.data_ptr():
                    old.copy_(new)


@pytest.fixture
def capture():
    def captured(function):
        with pytest.MonkeyPatch.context() as patch, no_reads(), Graph() as graph:
            patch.setattr(torch.cuda, "is_initialized", lambda: True)
            patch.setattr(torch.cuda, "is_current_stream_capturing", lambda: True)
            function()
        graph.undo()
        return graph.replay

    return captured


def test_keras_on_pytorch():
    checks = Path(__file__).with_name("keras_on_device.py")
    command = [sys.executable, "-m", "pytest", "-q", "-p", "no:cacheprovider", checks]
    subprocess.run(command, env=os.environ | {"KERAS_BACKEND": "torch"}, check=True)


def test_sharded_over_two_ranks(tmp_path):
    script = Path(__file__).with_name("device_ranks.py")
    run_ranks(["-Wignore", script], 2, tmp_path / "store", seconds=200)
