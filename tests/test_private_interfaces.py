"""Each shortcut through a private interface has a plain fallback, which gives the same weights."""

import subprocess
import sys
from functools import cache
from types import SimpleNamespace

import numpy as np
import pytest
import torch

import optfactory as of
from optfactory.backends.numpy import native as numpy_native
from optfactory.backends.pytorch import native as torch_native
from optfactory.engines.in_place.cpu import compiling, part, watching

NATIVE = {"numpy": numpy_native, "pytorch": torch_native}


def train(backend, engine="fused"):
    """Three steps, whose gradients change layout and go missing."""
    weights = {"a": np.ones((3, 3), "f4"), "b": np.ones((3, 3), "f4")}
    tensors = {name: torch.from_numpy(x).requires_grad_() for name, x in weights.items()}
    opt = of.build("sgd", weights if backend == "numpy" else tensors, lr=0.5, engine=engine)
    grad = np.arange(9, dtype="f4").reshape(3, 3)
    for grads in ({"a": grad, "b": grad}, {"a": grad.T, "b": None}, {"a": grad, "b": grad.T}):
        if backend == "numpy":
            opt.step(grads)
        else:
            for name, x in grads.items():
                tensors[name].grad = None if x is None else torch.from_numpy(x)
            opt.step()
    np.testing.assert_array_equal(weights["a"], 1 - grad - grad.T / 2)
    np.testing.assert_array_equal(weights["b"], 1 - grad / 2 - grad.T / 2)
    return of.engine_report(opt)["a"][0]


def forget(monkeypatch, module, name):
    monkeypatch.setattr(module, name, cache(getattr(module, name).__wrapped__))


@pytest.mark.parametrize("backend", NATIVE)
def test_the_compiled_watch_passes_its_check(backend):
    assert NATIVE[backend].compiled_watch() is not None
    assert train(backend) == "cpu"


@pytest.mark.parametrize(
    ("backend", "right", "wrong"),
    [
        ("numpy", "= array[0],", "= array[0] + 4,"),
        ("numpy", "0x500", "0"),
        ("pytorch", "same int64s(first)[apart + axis]", "pass"),
    ],
)
def test_a_watch_that_misreads_gives_way_to_the_plain_one(backend, right, wrong, monkeypatch):
    native = NATIVE[backend]
    monkeypatch.setattr(native, "_READER", native._READER.replace(right, wrong))
    forget(monkeypatch, native, "compiled_watch")
    assert native.compiled_watch() is None
    assert train(backend) == "cpu"


@pytest.mark.parametrize("backend", NATIVE)
def test_a_numba_without_entry_points_gives_way_to_the_plain_watch(backend, monkeypatch):
    monkeypatch.setattr(watching, "compiled", lambda *_: object())
    forget(monkeypatch, watching, "_kernel")
    forget(monkeypatch, NATIVE[backend], "compiled_watch")
    assert NATIVE[backend].compiled_watch() is None
    assert train(backend) == "cpu"


def test_a_numba_that_cannot_store_kernels_still_runs_them(monkeypatch):
    monkeypatch.setattr(compiling, "CompileResult", None)
    monkeypatch.setattr(compiling, "dumps", None)
    forget(monkeypatch, compiling, "_result_or_reason")
    forget(monkeypatch, part, "_kernel")
    assert train("numpy") == "cpu"


def test_a_numba_without_c_wrappers_gives_way_to_the_array_engine(monkeypatch):
    monkeypatch.setattr(compiling, "compiled", lambda *_: SimpleNamespace())
    forget(monkeypatch, part, "_kernel")
    with pytest.warns(of.OptFactoryWarning, match="no C function"):
        assert train("numpy", "auto") == "array"


def test_an_untested_pytorch_runs_each_hook_once():
    code = """
import torch
torch.__version__ = "99.0"
import optfactory as of
param, calls = torch.zeros(2, requires_grad=True), []
opt = of.build("sgd", [param], lr=0.5, engine="array")
assert hasattr(type(opt).step, "__wrapped__")
opt.register_step_post_hook(lambda *_: calls.append(param.tolist()))
param.grad = torch.ones(2)
opt.step()
assert calls == [[-0.5, -0.5]] and torch.is_grad_enabled()
"""
    subprocess.run([sys.executable, "-c", code], check=True)


def test_an_untested_chainer_is_asked_for_its_gradients(monkeypatch):
    from optfactory.backends.chainer.compat import import_chainer

    chainer = import_chainer()
    monkeypatch.setattr(chainer, "__version__", "7.7.0")
    link = chainer.links.Linear(1, 1, nobias=True, initialW=1.0)
    opt = of.build("sgd", link, lr=0.5)
    link.W.grad = np.ones((1, 1), "f4")
    opt.update()
    assert link.W.array.item() == 0.5


def test_a_keras_without_overflow_handlers_refuses_only_accumulation(monkeypatch):
    import keras

    from optfactory.backends.keras import loss_scaling

    scaler = keras.optimizers.LossScaleOptimizer
    monkeypatch.setattr(scaler, "build", scaler.build)  # So that it is put back.
    monkeypatch.setattr(loss_scaling, "_stateful", None)
    loss_scaling.install()
    weight = keras.Variable([1.0])

    def step(**recipe):
        inner = of.build({"optimizer": "sgd", **recipe}, [weight], lr=0.5, backend="keras")
        opt = scaler(inner, initial_scale=4.0)
        opt.build([weight])
        state = [variable.value for variable in opt.variables]
        return opt.stateless_apply(state, [keras.ops.array([4.0])], [weight.value])[0][0]

    assert step().tolist() == [0.5]
    with pytest.raises(of.OptFactoryError, match="`accumulate` needs"):
        step(accumulate=2)
