"""One way to drive named arrays through every backend. A framework is imported when it is used.

`BACKENDS[name](spec, weights, dtype=None, **arguments)` gives a driver. It has the optimizer in
`opt`; `step(grads)`, `run(stream)`, `flush()` and `weights()`, on dicts of NumPy arrays; and `read`
and `write`, which call one of optfactory's functions on the optimizer and its state.
"""

import os
from dataclasses import dataclass
from typing import Any

import eager
import numpy as np
import pytest
from arrays import assert_close

import optfactory as of
from optfactory.control import run_of

os.environ.setdefault("KERAS_BACKEND", "jax")


def _widened(array):
    return np.array(array, "float64" if "64" in str(array.dtype) else "float32")


def stepper(tx):
    """A JAX training step, given its gradients."""
    import optax

    def step(params, state, grads):
        updates, state = tx.update(grads, state, params)
        return optax.apply_updates(params, updates), state

    return step


class JaxDriver:
    def __init__(self, spec, weights, dtype=None, **arguments):
        import jax

        self.params = {name: jax.numpy.array(array, dtype) for name, array in weights.items()}
        self.opt = of.build(spec, self.params, **arguments)
        self.state = self.opt.init(self.params)
        self._step = jax.jit(stepper(self.opt), donate_argnums=(0, 1))

    def step(self, grads):
        grads = {name: grads.get(name) for name in self.params}
        self.params, self.state = self._step(self.params, self.state, grads)

    def run(self, stream):
        import jax

        stacked = {name: np.stack([grads[name] for grads in stream]) for name in self.params}
        step, carry = stepper(self.opt), (self.params, self.state)
        self.params, self.state = jax.lax.scan(lambda c, g: (step(*c, g), None), carry, stacked)[0]

    def weights(self):
        return {name: _widened(array) for name, array in self.params.items()}

    def flush(self):
        self.params, self.state = of.flush(self.opt, state=self.state, params=self.params)

    def read(self, function, *arguments):
        return function(self.opt, *arguments, state=self.state)

    def write(self, function, *arguments):
        self.state = self.read(function, *arguments)


class KerasDriver(eager.Driver):
    """Runs on the framework that KERAS_BACKEND names. Steps are compiled where `fit` compiles."""

    def __init__(self, spec, weights, dtype="float32", **arguments):
        import keras

        self.platform = keras.backend.backend()
        self.variables = {
            name: keras.Variable(array, dtype=dtype or "float32", name=name.split(".")[-1])
            for name, array in weights.items()
        }
        self.opt = of.build(spec, self.variables, **arguments)

    def _tensors(self, grads):
        from keras.ops import convert_to_tensor

        return [convert_to_tensor(grads[k]) if k in grads else None for k in self.variables]

    def step(self, grads):
        self.opt.apply(self._tensors(grads))

    def run(self, stream):
        variables = list(self.variables.values())
        self.opt.build(variables)
        if self.platform == "jax":
            import jax

            def step(carry, grads):
                return self.opt.stateless_apply(carry[1], grads, carry[0]), None

            stacked = [np.stack([grads[name] for grads in stream]) for name in self.variables]
            carry = [v.value for v in variables], [v.value for v in self.opt.variables]
            weights, state = jax.lax.scan(step, carry, stacked)[0]
            for variable, value in zip(
                variables + self.opt.variables, weights + state, strict=True
            ):
                variable.assign(value)
            return
        apply = self.opt.apply
        if self.platform == "tensorflow":
            import tensorflow as tf

            apply = tf.function(apply)
        for grads in stream:
            apply(self._tensors(grads))

    def weights(self):
        return {name: _widened(v.numpy()) for name, v in self.variables.items()}


class MlxDriver(eager.Driver):
    def __init__(self, spec, weights, dtype=None, **arguments):
        import mlx.core as mx

        dtype = getattr(mx, dtype or "float32")
        self.params = {name: mx.array(array).astype(dtype) for name, array in weights.items()}
        self.opt = of.build(spec, self.params, **arguments)

    def step(self, grads):
        import mlx.core as mx

        grads = {name: mx.array(grads[name]) if name in grads else None for name in self.params}
        self.params |= self.opt.apply_gradients(grads, self.params)
        mx.eval(self.params, self.opt.state)

    def weights(self):
        import mlx.core as mx

        return {name: np.array(x.astype(mx.float32)) for name, x in self.params.items()}

    def flush(self):
        of.flush(self.opt, params=self.params)


@dataclass(frozen=True)
class Backend:
    """`dtype` is the widest that it works in unaided."""

    name: str
    driver: Any = None
    engine: str = "auto"

    def __call__(self, spec, weights, dtype=None, **arguments):
        if self.traced:
            return self.driver(spec, weights, dtype, **arguments)
        return eager.Driver(self.name, spec, weights, dtype, engine=self.engine, **arguments)

    @property
    def traced(self):
        return self.driver is not None

    @property
    def dtype(self):
        return "float32" if self.traced else "float64"

    def array(self, *values):
        return np.array(values, self.dtype)

    def as_torch(self, arrays):
        """The arrays in PyTorch's layout. JAX and Keras store a kernel `[*kernel, in, out]`."""
        turns = self.name in ("jax", "keras")
        return {
            k: x.transpose(-1, -2, *range(x.ndim - 2)) if turns and k.endswith("kernel") else x
            for k, x in arrays.items()
        }

    def assert_close(self, actual, expected):
        assert_close(actual, expected, *((0, 1e-6) if self.traced else ()))


BACKENDS = {name: Backend(name) for name in eager.BACKENDS} | {
    name: Backend(name, driver)
    for name, driver in {"jax": JaxDriver, "keras": KerasDriver, "mlx": MlxDriver}.items()
}
ENGINES = {
    f"{name}-{engine}": Backend(name, engine=engine)
    for name in eager.BACKENDS
    for engine in eager.ENGINES
} | {name: backend for name, backend in BACKENDS.items() if backend.traced}


def on(backends, *names):
    """Run a test on these of the backends, or on all."""
    names = names or list(backends)
    return pytest.mark.parametrize("backend", [backends[name] for name in names], ids=names)


def slots_of(driver):
    return driver.read(lambda opt, state=None: run_of(opt).snapshot(state)).slots


def assert_one_step_as_on_numpy(rule, layouts, weights, grads, moved):
    """`layouts` turns each kernel into PyTorch's. Anything else is a bias, so a vector there."""

    def laid_out(arrays):
        return {name: layouts.get(name, np.ravel)(x).copy() for name, x in arrays.items()}

    expected = laid_out(weights)
    of.build(rule, expected, engine="array").step(laid_out(grads))
    assert_close(laid_out(moved), expected, 0, 1e-6)
