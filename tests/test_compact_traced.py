"""`state_dtype` on JAX and Keras, against the eager engines and against float state."""

import os
import subprocess
import sys

import jax
import numpy as np
import optax
import pytest
from trajectories import error, problem

import optfactory as of

os.environ.setdefault("KERAS_BACKEND", "jax")

# The small ones are packed together, the large one is alone, and no size fills its last block.
SHAPES = [(7, 50), (), (0, 3), (3,), (130,), (129, 129)]
ADAMW = {"optimizer": {"name": "adamw", "lr": 0.01}, "accumulate": 2, "clip": {"norm": 50}}
ADAGRAD = {"optimizer": {"name": "adagrad", "lr": 0.1, "initial_accumulator_value": 0.3}}
ENGINES = {"numpy": "array", "jax": "auto", "keras": "auto"}


class Model:
    state = None

    def __init__(self, backend, recipe, weights):
        self.backend, self.names = backend, [f"p{index}" for index in range(len(weights))]
        self.params = dict(zip(self.names, map(np.array, weights), strict=True))
        if backend == "keras":
            import keras

            self.params = [keras.Variable(w, name=name) for name, w in self.params.items()]
        self.opt = of.build(recipe, self.params, backend=backend, engine=ENGINES[backend])
        if backend == "jax":
            self.state = self.opt.init(self.params)

    def train(self, grads):
        for each in grads:
            named = dict(zip(self.names, each, strict=True))
            if self.backend == "jax":
                updates, self.state = self.opt.update(named, self.state, self.params)
                self.params = optax.apply_updates(self.params, updates)
            elif self.backend == "keras":
                self.opt.apply(each, self.params)
            else:
                self.opt.step(named)
        if self.backend == "keras":
            return [np.array(variable.numpy()) for variable in self.params]
        return [np.array(self.params[name]) for name in self.names]

    def save(self, path):
        of.save_state(self.opt, path, state=self.state)

    def load(self, path):
        self.state = of.load_state(self.opt, path, state=self.state)


def check(backend, recipe, path, dtype="float32"):
    """It rounds as the eager engines do, resumes exactly, and they can take it over."""
    weights, grads = problem(SHAPES, 12, dtype=dtype)
    grads[2][0][0, 0] = np.nan if "clip" in recipe else 0
    expected = Model("numpy", recipe, weights).train(grads)
    model = Model(backend, recipe, weights)
    halfway = model.train(grads[:7])
    model.save(path)
    found = model.train(grads[7:])
    wide = [[w.astype("float32") for w in each] for each in (found, expected, weights)]
    assert error(*wide) < (0.003 if dtype == "float32" else 0.03)
    (eager := Model("numpy", recipe, halfway)).load(path)
    assert error([w.astype("float32") for w in eager.train(grads[7:])], *wide[1:]) < 0.03
    model.load(path)
    if backend == "keras":
        for variable, values in zip(model.params, halfway, strict=True):
            variable.assign(values)
    else:
        model.params = dict(zip(model.names, halfway, strict=True))
    assert [w.tobytes() for w in model.train(grads[7:])] == [w.tobytes() for w in found]


@pytest.mark.filterwarnings("ignore:.*skipped")
@pytest.mark.parametrize(
    ("recipe", "state_dtype", "dtype"),
    [
        (ADAMW, "int8", "float32"),
        (ADAMW, "bfloat16", "float32"),
        (ADAGRAD, "int8", "float16"),
    ],
)
def test_it_follows_the_eager_engines_and_resumes(recipe, state_dtype, dtype, tmp_path):
    check("jax", recipe | {"state_dtype": state_dtype}, tmp_path / "state", dtype)


def test_a_keras_model_fits_and_its_own_file_holds_the_codes(tmp_path):
    import keras

    x, model = np.eye(4, dtype="float32"), keras.Sequential([keras.Input([4])])
    model.add(keras.layers.Dense(4, use_bias=False, kernel_initializer="zeros"))
    model.compile(of.build("adam", model, lr=0.01, state_dtype="int8"), "mse")
    model.fit(x, x + 9, epochs=3, verbose=0)
    np.testing.assert_allclose(model.get_weights()[0], 0.03, rtol=0.01)
    model.save(tmp_path / "model.keras")
    loaded = keras.saving.load_model(tmp_path / "model.keras")
    saved, found = ([v.numpy() for v in m.optimizer.variables] for m in (model, loaded))
    assert sum(array.dtype == "int8" for array in found) == 2
    np.testing.assert_equal(found, saved)


def test_keras_on_pytorch(tmp_path):
    command = [sys.executable, __file__, tmp_path / "state"]
    subprocess.run(command, env=os.environ | {"KERAS_BACKEND": "torch"}, check=True)


@pytest.mark.parametrize(("state_dtype", "size"), [("bfloat16", 4), ("int8", 2.125)])
def test_bytes_per_parameter(state_dtype, size):
    params = {"w": np.zeros((256, 256), "float32")}
    tx = of.build("adamw", params, backend="jax", state_dtype=state_dtype)
    arrays = jax.tree.leaves(jax.eval_shape(tx.init, params))
    assert sum(x.size * x.dtype.itemsize for x in arrays if x.size > 1) == size * 256**2


@pytest.mark.parametrize(
    ("recipe", "bytes_per_value"),
    [
        ({"optimizer": "adamw", "state_dtype": "int8"}, 8),
        ({"optimizer": "adamw", "clip": 1.0}, 1),
        ({"optimizer": "prodigy"}, 2),
    ],
)
def test_a_step_on_the_cpu_needs_few_temporaries(recipe, bytes_per_value):
    params = {"w": jax.ShapeDtypeStruct((2048, 2048), "float32")}
    tx = of.build(recipe, params, backend="jax")

    def step(params, state, grads):
        updates, state = tx.update(grads, state, params)
        return optax.apply_updates(params, updates), state

    state = jax.eval_shape(tx.init, params)
    compiled = jax.jit(step, donate_argnums=(0, 1)).lower(params, state, params).compile()
    assert compiled.memory_analysis().temp_size_in_bytes < bytes_per_value * 2048**2


def test_a_derivative_passes_through_steps_that_apply_nothing():
    """It is that of one step on the window's mean, to the weights and to the state."""
    weights, *grads = jax.numpy.array([[1, -2, 3], [1, 2, -1], [3, -1, 2]], "float32")

    def derivative(accumulate, stream):
        tx = of.build({"optimizer": {"name": "lamb", "lr": 0.1}, "accumulate": accumulate}, weights)

        def loss(params, state):
            for grad in stream:
                updates, state = tx.update(grad + params, state, params)
                params = params + updates
            return (params**2).sum()

        return jax.jit(jax.grad(loss, (0, 1), allow_int=True))(weights, tx.init(weights))

    found, to_state = derivative(2, grads)
    np.testing.assert_allclose(found, derivative(1, [sum(grads) / 2])[0], rtol=1e-5)
    assert all(np.isfinite(x).all() for x in jax.tree.leaves(to_state) if x.shape == weights.shape)


def test_an_explicit_mesh_of_one_device():
    """It refuses the reshaping that speeds up sums and int8 state on a CPU."""
    recipe = {"optimizer": "adam", "clip": 1.0, "state_dtype": "int8"}
    mesh = jax.make_mesh((1,), ("x",), axis_types=(jax.sharding.AxisType.Explicit,))
    with jax.set_mesh(mesh):
        params = jax.device_put(np.ones((130, 256), "float32"), jax.P(None, "x"))
        tx = of.build(recipe, params)
        updates, _ = tx.update(params, tx.init(params), params)
    np.testing.assert_allclose(updates, -1e-3, rtol=1e-4)


def test_blocks_of_equal_or_cancelling_values_stay_close():
    """A compiler can round a value in two ways, which must not put it outside its block's range."""
    rng, recipe = np.random.default_rng(0), {"optimizer": "adam", "state_dtype": "int8"}
    first = np.repeat(rng.random(200, "float32") + 0.1, 128)
    grads = [[first * factor] for factor in (1, 0.7, 1.3, -1.92, 1, 0.3, 1, 1)]
    weights = [np.zeros_like(first)]
    expected = Model("numpy", "adam", weights).train(grads)[0]
    np.testing.assert_allclose(Model("jax", recipe, weights).train(grads)[0], expected, rtol=1e-3)


if __name__ == "__main__":
    check("keras", ADAMW | {"state_dtype": "int8"}, sys.argv[1])
