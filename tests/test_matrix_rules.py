"""LAMB and LARS against Optax, Adafactor and Muon against torch.optim, in every layout."""

from itertools import product

import numpy as np
import pytest
import torch
from trajectories import error, problem, run_optax, run_ours, run_torch

import optfactory

RULES = ["lamb", "lars", "adafactor", "muon"]
SHAPES = [(7, 4), (3, 9), (5, 5), (4, 3, 2, 5), (6,), ()]
CASES = [
    ("lamb", {"learning_rate": 1e-3}),
    ("lamb", {"learning_rate": 0.01, "b1": 0.8, "b2": 0.95, "eps": 1e-7, "weight_decay": 0.1}),
    ("lars", {"learning_rate": 1.0}),
    ("lars", {"learning_rate": 2.0, "momentum": 0.0, "trust_coefficient": 0.01, "eps": 1e-6}),
    ("lars", {"learning_rate": 2.0, "momentum": 0.5, "nesterov": True, "weight_decay": 1e-3}),
    ("adafactor", {}),
    ("adafactor", {"lr": 0.5, "beta2_decay": -0.5, "eps": (1e-6, 0.1), "d": 1.2}),
    ("adafactor", {"weight_decay": 0.1, "maximize": True}),
    ("muon", {}),
    ("muon", {"lr": 0.02, "momentum": 0.8, "nesterov": False, "weight_decay": 0, "eps": 1e-5}),
    ("muon", {"adjust_lr_fn": "match_rms_adamw", "ns_coefficients": (2, -1.5, 0.5), "ns_steps": 8}),
]


def reference(name, options, weights, grads, halve_every=None):
    if name in ("lamb", "lars"):
        return run_optax(name, options, weights, grads, halve_every)
    if name == "adafactor":
        return run_torch("Adafactor", options, weights, grads, halve_every)
    shared = {"lr": options.get("lr", 1e-3), "weight_decay": options.get("weight_decay", 0.1)}
    results = []
    for index, w in enumerate(weights):
        peer = ("Muon", options) if w.ndim > 1 else ("AdamW", shared)
        shape = (len(w), -1) if w.ndim > 1 else w.shape
        stream = [[step[index].reshape(shape)] for step in grads]
        with pytest.MonkeyPatch.context() as patch:
            # Keeps PyTorch's iteration in the weights' dtype.
            patch.setattr(torch.Tensor, "bfloat16", torch.Tensor.clone)
            [result] = run_torch(*peer, [w.reshape(shape)], stream, halve_every)
        results.append(result.reshape(w.shape))
    return results


def assert_each_close(found, expected, start, limit):
    for ours, theirs, first in zip(found, expected, start, strict=True):
        assert error([ours], [theirs], [first]) < limit, f"shape {first.shape}"


@pytest.mark.parametrize("scale", [1.0, 1e-6])
@pytest.mark.parametrize(("name", "options"), CASES)
def test_matches_reference_on_every_eager_backend(name, options, scale):
    weights, grads = problem(SHAPES, 30, scale)
    expected = reference(name, options, weights, grads, 10)
    for backend, engine in product(("numpy", "pytorch", "chainer"), ("auto", "array")):
        found = run_ours(name, options, weights, grads, backend, engine, 10)
        assert_each_close(found, expected, weights, 1e-9)


def test_muon_matches_pytorchs_bfloat16_iteration():
    weights, grads = problem([(16, 4), (8, 24), (12, 12)], 30, 1e-3, "float32")
    found = run_ours("muon", {}, weights, grads, "pytorch")
    assert_each_close(found, run_torch("Muon", {}, weights, grads), weights, 0.03)


@pytest.mark.parametrize(("name", "options"), [CASES[1], CASES[4], CASES[5], CASES[8]])
def test_weights_that_start_at_zero(name, options):
    weights, grads = problem(SHAPES, 5)
    weights = [np.zeros_like(w) for w in weights]
    expected = reference(name, options, weights, grads)
    assert_each_close(run_ours(name, options, weights, grads), expected, weights, 1e-9)


@pytest.mark.parametrize("backend", ["numpy", "pytorch", "chainer"])
@pytest.mark.parametrize("dtype", ["float16", "float64"])
@pytest.mark.parametrize("name", RULES)
def test_zero_gradients_and_empty_tensors(name, dtype, backend):
    shapes = [(3, 2), (2,), (), (0,), (0, 3), (3, 0), (1, 1)]
    weights = [np.full(shape, value, dtype) for shape in shapes for value in (0, 1)]
    grads = [[np.zeros_like(w) for w in weights]] * 3
    for engine in ("auto", "array") if dtype == "float64" else ("array",):
        found = run_ours(name, {"weight_decay": 0}, weights, grads, backend, engine)
        for after, before in zip(found, weights, strict=True):
            np.testing.assert_array_equal(after, before, strict=True)


@pytest.mark.parametrize("name", ["lamb", "lars"])
def test_two_pass_kernel_with_chunks_groups_clipping_and_missing_gradients(name):
    start, grads = problem([(700, 900), (5,), (300, 400), (3, 2)], 4)
    recipe = {
        "optimizer": {"name": name, "lr": 0.1, "weight_decay": 0.1},
        "groups": [{"max_ndim": 1, "weight_decay": 0, "lr_scale": 3}],
        "clip": {"tensor_norm": 2.0},
    }
    results = {}
    for engine in ("fused", "array"):
        weights = dict(zip("abcd", [w.copy() for w in start], strict=True))
        weights["c"] = np.asfortranarray(weights["c"])
        optimizer = optfactory.build(recipe, weights, engine=engine)
        for absent, step in zip("dabc", grads, strict=True):
            optimizer.step(dict(zip("abcd", step, strict=True)) | {absent: None})
        used = {used for used, _ in optimizer.optfactory_run.engine_report().values()}
        assert used == {"cpu" if engine == "fused" else "array"}
        results[engine] = list(weights.values())
    assert_each_close(results["fused"], results["array"], start, 1e-9)


@pytest.mark.parametrize("name", RULES)
def test_gradients_are_left_alone(name):
    [weight], [[grad]] = problem([(4, 3)], 1)
    given = grad.copy()
    optfactory.build(name, {"w": weight}, weight_decay=0.1).step({"w": given})
    np.testing.assert_array_equal(given, grad)


def test_state_has_pytorchs_names_and_shapes():
    def state_shapes(make, shapes):
        params = [torch.ones(shape, requires_grad=True) for shape in shapes]
        optimizer = make(params)
        sum(param.sum() for param in params).backward()
        optimizer.step()
        states = [optimizer.state[param] for param in params]
        return [{k: v.shape for k, v in state.items() if k != "step"} for state in states]

    for name, shapes in {"Adafactor": SHAPES, "Muon": [(3, 4)]}.items():
        ours = state_shapes(lambda params, name=name: optfactory.build(name, params), shapes)
        assert ours == state_shapes(getattr(torch.optim, name), shapes)


def test_muon_gives_embeddings_to_adamw():
    weights, grads = problem([(6, 4), (3, 4)], 5)
    model = torch.nn.Sequential(torch.nn.Embedding(6, 4), torch.nn.Linear(4, 3, bias=False))
    params = list(model.double().parameters())
    for param, weight in zip(params, weights, strict=True):
        param.data = torch.tensor(weight)
    optimizer = optfactory.build("muon", model, lr=0.01)
    for step in grads:
        for param, grad in zip(params, step, strict=True):
            param.grad = torch.tensor(grad)
        optimizer.step()
    expected = [
        run_torch("AdamW", {"lr": 0.01, "weight_decay": 0.1}, weights, grads)[0],
        reference("muon", {"lr": 0.01}, weights, grads)[1],
    ]
    assert_each_close([param.detach().numpy() for param in params], expected, weights, 1e-9)


# A dense layer from 6 to 15, and a 2 x 4 convolution from 3 to 5, as PyTorch stores them.
LAYERS = [(15, 6), (15,), (5, 3, 2, 4), (5,)]
TO_CHANNELS_LAST = [(1, 0), (0,), (2, 3, 1, 0), (0,)]


def transposed(arrays):
    return [a.transpose(axes) for a, axes in zip(arrays, TO_CHANNELS_LAST, strict=True)]


def run_on_jax(name, options, weights, grads):
    import jax
    import optax

    def tree(arrays):
        dense, conv = ({"kernel": arrays[i], "bias": arrays[i + 1]} for i in (0, 2))
        return jax.tree.map(jax.numpy.asarray, {"Dense_0": dense, "Conv_0": conv})

    params = tree(weights)
    transform = optfactory.build(name, params, **options)
    state, update = transform.init(params), jax.jit(transform.update)
    for step in grads:
        increments, state = update(tree(step), state, params)
        params = optax.apply_updates(params, increments)
    return [
        np.asarray(params[k][leaf]) for k in ("Dense_0", "Conv_0") for leaf in ("kernel", "bias")
    ]


def run_on_keras(name, options, weights, grads):
    import keras

    inputs = [keras.Input((6,)), keras.Input((4, 4, 3))]
    layers = [keras.layers.Dense(15), keras.layers.Conv2D(5, (2, 4))]
    model = keras.Model(inputs, [layer(x) for layer, x in zip(layers, inputs, strict=True)])
    variables = [variable for layer in layers for variable in (layer.kernel, layer.bias)]
    for variable, weight in zip(variables, weights, strict=True):
        variable.assign(weight)
    optimizer = optfactory.build(name, model, **options)
    for step in grads:
        optimizer.apply([keras.ops.convert_to_tensor(grad) for grad in step], variables)
    return [variable.numpy() for variable in variables]


@pytest.mark.parametrize("run", [run_on_jax, run_on_keras])
@pytest.mark.parametrize(("name", "options"), [CASES[1], CASES[4], CASES[7], CASES[8]])
def test_the_update_is_the_same_after_transposing(name, options, run):
    weights, grads = problem(LAYERS, 8, 1e-2, "float32")
    expected = transposed(reference(name, options, weights, grads))
    found = run(name, options, transposed(weights), [transposed(step) for step in grads])
    assert_each_close(found, expected, transposed(weights), 1e-4)


@pytest.mark.filterwarnings("error", "ignore:These parameters have no names")
@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
@pytest.mark.parametrize("rule", ["lamb", "lars", "adafactor", "muon"])
def test_tensors_of_one_shape_update_as_they_do_alone(rule, dtype):
    torch.manual_seed(0)
    shapes = [(5, 3), (4,), (2, 3, 2), (), (0, 2)] * 3
    together = [(10.0**-i * torch.randn(s)).to(dtype) for i, s in enumerate(shapes, -1)]
    together[5].zero_()
    alone = [tensor.clone() for tensor in together]
    groups = [together, *([tensor] for tensor in alone)]
    optimizers = [
        optfactory.build(rule, group, engine="array", weight_decay=0.1) for group in groups
    ]
    for step in range(3):
        for index, (a, b) in enumerate(zip(together, alone, strict=True)):
            a.grad = b.grad = None if index == step else torch.randn_like(a)
        for optimizer in optimizers:
            optimizer.step()
    torch.testing.assert_close(together, alone)
