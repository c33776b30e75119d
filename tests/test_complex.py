"""Complex parameters are updated as two reals. test_optim_db.py compares them with torch.optim."""

import copy
import os
import pickle

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
import torch
from numpy.testing import assert_allclose

import optfactory as of
from optfactory import optim

SHAPES = {"matrix": (4, 3), "vector": (5,), "scalar": (), "empty": (0, 2)}
WRAPPED = {
    "optimizer": {"name": "adamw", "lr": 0.1},
    "wrap": ["cautious", {"name": "ema", "decay": 0.5}],
    "clip": {"norm": 1.0},
    "accumulate": 2,
    "nonfinite": "skip",
}


def values(seed, dtype="complex64"):
    rng = np.random.default_rng(seed)
    drawn = {name: rng.normal(size=(*shape, 2)) @ [1, 1j] for name, shape in SHAPES.items()}
    return {name: np.array(x, dtype) for name, x in drawn.items()} | {
        "real": rng.normal(size=3).astype("float32")
    }


def two_reals(x):
    x = np.asarray(x)
    return np.stack([x.real, x.imag], -1) if np.iscomplexobj(x) else x


class Numpy:
    """One backend's run, fed with NumPy's arrays."""

    where = property(lambda self: {})

    def __init__(self, recipe, params, **keywords):
        self.params = copy.deepcopy(params)
        self.opt = of.build(recipe, self.params, **keywords)

    def step(self, grads):
        self.opt.step(grads)

    def read(self):
        return {name: np.array(x) for name, x in self.params.items()}

    def evaluated(self):
        with of.eval_weights(self.opt):
            return self.read()

    def take(self, state):
        pass


class Torch(Numpy):
    def __init__(self, recipe, params, **keywords):
        self.params = {name: torch.tensor(x, requires_grad=True) for name, x in params.items()}
        self.opt = of.build(recipe, list(self.params.items()), **keywords)

    def step(self, grads):
        for name, grad in grads.items():  # Lazily conjugated, as autograd may leave it.
            self.params[name].grad = torch.tensor(grad.conj()).conj()
        self.opt.step()

    def read(self):
        return {name: x.detach().numpy().copy() for name, x in self.params.items()}


class Jax(Numpy):
    where = property(lambda self: {"state": self.state})

    def __init__(self, recipe, params, **keywords):
        self.params = jax.tree.map(jnp.asarray, params)
        self.opt = of.build(recipe, self.params, **keywords)
        self.state = self.opt.init(self.params)

    def step(self, grads):
        updates, self.state = self.opt.update(grads, self.state, self.params)
        self.params = optax.apply_updates(self.params, updates)

    def evaluated(self):
        return of.eval_weights(self.opt, state=self.state, params=self.params)

    def take(self, state):
        self.state = state


BACKENDS = pytest.mark.parametrize("backend", [Numpy, Torch, Jax])


def trained(run, seeds, form=lambda x: x):
    for seed in seeds:
        run.step({name: form(x) for name, x in values(seed).items()})
    return run


def assert_close(found, expected, tolerance=2e-6):
    for name, x in expected.items():
        assert_allclose(two_reals(found[name]), two_reals(x), 0, tolerance, err_msg=name)


@pytest.mark.parametrize(
    ("backend", "recipe", "keywords"),
    [
        *[(backend, WRAPPED, {}) for backend in (Numpy, Torch, Jax)],
        (Torch, WRAPPED, {"capturable": True}),
        (Torch, "adam", {"capturable": True}),
        (Torch, "adam", {"state_dtype": "int8", "engine": "array"}),
        (Numpy, "lion", {"state_dtype": "bfloat16", "engine": "array"}),
        *[
            (Torch, name, {"engine": "array"})
            for name in ("lamb", "prodigy", "schedule_free_adamw")
        ],
    ],
)
def test_a_run_equals_one_on_two_reals(backend, recipe, keywords):
    run = trained(backend(recipe, values(0), **keywords), range(1, 7))
    reals = backend(recipe, {name: two_reals(x) for name, x in values(0).items()}, **keywords)
    trained(reals, range(1, 7), two_reals)
    assert_close(run.read(), reals.read())
    assert_close(run.evaluated(), reals.evaluated())
    assert_close(run.read(), reals.read())
    assert of.engine_report(run.opt).keys() == of.engine_report(reals.opt).keys()


@pytest.mark.parametrize(
    ("backend", "engine"), [(Numpy, "array"), (Torch, "fused"), (Torch, "array"), (Jax, "auto")]
)
def test_adaptive_clipping_takes_a_row_or_a_vector_for_a_unit(backend, engine):
    recipe = {"optimizer": {"name": "sgd", "lr": 1.0}, "clip": {"adaptive": 0.1}}
    run, expected = trained(backend(recipe, values(0), engine=engine), [1, 1]), values(0)
    for name in ["matrix", "vector", "scalar"] * 2:
        weights, grad = np.atleast_2d(expected[name], values(1)[name])
        limit, size = (np.linalg.norm(x, axis=1, keepdims=True) for x in (0.1 * weights, grad))
        expected[name] = (weights - grad * np.minimum(1, limit / size)).reshape(SHAPES[name])
    del expected["real"]
    assert_close(run.read(), expected)


@BACKENDS
@pytest.mark.filterwarnings("ignore::optfactory.errors.OptFactoryWarning")
def test_a_spoilt_imaginary_part_skips_the_update(backend):
    run, grads = backend(WRAPPED, values(0)), values(1)
    grads["vector"].imag[2] = np.inf
    run.step(grads)
    assert_close(trained(run, [2]).read(), values(0), 0)


@pytest.mark.parametrize(("source", "target"), [(Torch, Jax), (Jax, Numpy), (Numpy, Torch)])
def test_a_state_file_moves_between_backends(source, target, tmp_path):
    first = trained(source(WRAPPED, values(0)), range(1, 4))
    of.save_state(first.opt, tmp_path / "state", **first.where)
    second = target(WRAPPED, first.read())
    second.take(of.load_state(second.opt, tmp_path / "state", **second.where))
    assert_close(trained(second, range(4, 7)).read(), trained(first, range(4, 7)).read())
    assert_close(second.evaluated(), first.evaluated())


def test_checkpoints_inside_eval_weights_hold_the_training_weights(tmp_path):
    first = trained(Torch(WRAPPED, values(0)), range(1, 5))
    with of.eval_weights(first.opt):
        of.save_state(first.opt, tmp_path / "state")
        saved, shipped = copy.deepcopy(first.opt.state_dict()), first.read()
    runs = [backend(WRAPPED, shipped) for backend in (Torch, Torch, Numpy, Jax)]
    runs[0].opt.load_state_dict(saved)
    for run in runs[1:3]:
        of.load_state(run.opt, tmp_path / "state")
    last = runs[3]
    last.params, _ = of.load_state(last.opt, tmp_path / "state", params=last.params, **last.where)
    for run in runs:
        assert_close(run.read(), first.read(), 0)


def test_a_real_parameters_state_does_not_fit_a_complex_one(tmp_path):
    reals = Torch("adam", {name: x.real for name, x in values(0).items()})
    trained(reals, [1], np.real)
    of.save_state(reals.opt, tmp_path / "state")
    opt = Torch("adam", values(0)).opt
    with pytest.raises(of.OptFactoryError, match="shape"):
        of.load_state(opt, tmp_path / "state")
    with pytest.raises(of.OptFactoryError, match="shape"):
        opt.load_state_dict(reals.opt.state_dict())


@BACKENDS
@pytest.mark.parametrize("state_dtype", ["float32", "bfloat16"])
def test_slots_are_read_and_written_as_complex_numbers(backend, state_dtype):
    run = backend("adam", values(0), state_dtype=state_dtype)
    for name in ("matrix", "scalar"):
        for value in (np.full(SHAPES[name], 1 - 2j), 0.5j, 2):
            run.take(of.set_slot(run.opt, name, "exp_avg", value, **run.where))
            found = np.asarray(of.get_slot(run.opt, name, "exp_avg", **run.where))
            assert (found.shape, found.dtype) == (SHAPES[name], "complex64")
            assert (found == value).all()
    with pytest.raises(of.OptFactoryError, match=r"has shape \(4, 3\)"):
        of.set_slot(run.opt, "matrix", "exp_avg", np.ones((4, 3, 2)), **run.where)


@BACKENDS
@pytest.mark.parametrize("name", ["muon", "adafactor", "soap", "galore"])
def test_matrix_rules_refuse_them(backend, name):
    with pytest.raises(of.OptFactoryError, match="not support complex parameters, such as 'w'"):
        backend(name, {"w": np.ones((4, 3), "complex64")})


@pytest.mark.filterwarnings("ignore:Complex", "ignore:ComplexHalf")
@pytest.mark.parametrize("dtype", [torch.complex32, torch.complex128])
def test_other_widths(dtype):
    param = torch.randn(6, generator=torch.manual_seed(0), dtype=torch.complex64).to(dtype)
    real = torch.view_as_real(param).clone()
    opts = [
        of.build("sgd", [x.requires_grad_()], momentum=0.9, engine="array") for x in (param, real)
    ]
    for _ in range(3):
        param.grad, real.grad = param.detach().clone(), real.detach().clone()
        for opt in opts:
            opt.step()
    assert torch.equal(torch.view_as_real(param), real)
    state = opts[0].state[param]["momentum_buffer"]
    assert torch.equal(torch.view_as_real(state), opts[1].state[real]["momentum_buffer"])


@pytest.mark.filterwarnings("ignore:Complex modules")
def test_a_model_trains_as_with_torch_optim_through_casts_moves_and_copies():
    def run(cls):
        torch.manual_seed(0)
        model = torch.nn.Sequential(torch.nn.Linear(3, 4), torch.nn.Linear(4, 2))
        opt = cls(model.parameters(), lr=0.05)
        model.to(torch.complex64)
        x, (first, last) = torch.randn(8, 3, dtype=torch.complex64), model
        last.weight.data = torch.randn(2, 8, dtype=torch.complex64)[:, ::2]
        for index in range(6):
            opt.zero_grad()
            (model(x) - 1j).abs().square().mean().backward()
            opt.step()
            if index == 1:
                first.weight.data = first.weight.data.T.contiguous().T
                opt.state[first.bias]["exp_avg"] = torch.zeros_like(first.bias)
            if index == 3:
                model, opt = pickle.loads(pickle.dumps((model, opt)))
        return model, opt

    (model, opt), (expected, _) = run(optim.AdamW), run(torch.optim.AdamW)
    torch.testing.assert_close(model.state_dict(), expected.state_dict())
    assert of.engine_report(opt)["0"][0] == "cpu"


@pytest.mark.parametrize("name", ["sgd", "adagrad"])
def test_a_sparse_gradient_counts_as_the_dense_one(name):
    runs, grad = [Torch(name, values(0)) for _ in range(2)], torch.tensor(values(1)["matrix"])
    grad[::2] = 0
    for run, given in zip(runs, [grad, grad.to_sparse(1)], strict=True):
        run.params["matrix"].grad = given
        run.opt.step()
        run.opt.step()
    assert_close(runs[1].read(), runs[0].read())
    with pytest.raises(of.OptFactoryError, match="lazy_rows does not support complex"):
        Torch(name, values(0), lazy_rows=True)


def test_a_lazily_conjugated_parameter_is_refused():
    with pytest.raises(of.OptFactoryError, match="resolve_conj"):
        of.build("adam", [torch.nn.Parameter(torch.ones(2, dtype=torch.complex64).conj())])


def test_a_jax_loop_descends_as_with_optax():
    def loss(params):
        return jnp.sum(jnp.abs(params["w"] - (1 - 2j)) ** 2)

    def run(tx):
        def step(carry, _):
            params, state = carry
            updates, state = tx.update(optax.tree.conj(jax.grad(loss)(params)), state, params)
            return (optax.apply_updates(params, updates), state), None

        return jax.lax.scan(step, (start, tx.init(start)), length=60)[0][0]

    start = {"w": jnp.asarray(values(0)["vector"])}
    found = run(of.build("adam", start, lr=0.2))
    assert loss(found) < 0.01 * loss(start)
    assert_close(found, run(optax.contrib.split_real_and_imaginary(optax.adam(0.2))), 1e-4)


@pytest.mark.filterwarnings("ignore:__array__ implementation")
def test_keras_fits_as_torch_optim_does():
    os.environ.setdefault("KERAS_BACKEND", "jax")
    import keras

    class Gain(keras.layers.Layer):
        def build(self, shape):
            self.w = self.add_weight(
                (1,), lambda shape, dtype: np.array([1 + 2j], dtype), "complex64"
            )

        def call(self, x):
            return x * (keras.ops.real(self.w.value) + 2 * keras.ops.imag(self.w.value))

    model = keras.Sequential([keras.Input((1,)), Gain()])
    model.compile(of.build("sgd", model, lr=0.02, momentum=0.5), "mse")
    model.fit(np.ones((1, 1)), np.zeros((1, 1)), epochs=4, verbose=0)
    w = torch.tensor([1 + 2j], requires_grad=True)
    opt = torch.optim.SGD([w], lr=0.02, momentum=0.5)
    for _ in range(4):
        opt.zero_grad()
        (w.real + 2 * w.imag).square().sum().backward()
        opt.step()
    assert_allclose(model.weights[0].numpy(), w.detach().numpy(), 1e-5)
