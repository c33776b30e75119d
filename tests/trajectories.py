"""Run one optimizer, ours or a framework's own, over a fixed stream of gradients.

Weights are a list of NumPy arrays, and gradients one such list for each update. Every function
returns the final weights. With `halve_every`, the rate halves after that many updates.
"""

import os
from functools import cache

import numpy as np

import optfactory

os.environ.setdefault("KERAS_BACKEND", "jax")


def problem(shapes, steps, scale=1.0, dtype="float64", seed=0):
    """Weights, and noisy gradients that drift, so that averages of them do not vanish."""
    rng = np.random.default_rng(seed)
    weights = [np.array(0.1 * rng.standard_normal(shape), dtype) for shape in shapes]
    drifts = [0.5 * rng.standard_normal(shape) for shape in shapes]
    grads = [
        [np.array(scale * (d + rng.standard_normal(np.shape(d))), dtype) for d in drifts]
        for _ in range(steps)
    ]
    return weights, grads


def error(found, expected, start):
    """The distance between two results, as a share of the distance moved."""
    assert [(a.shape, a.dtype) for a in found] == [(a.shape, a.dtype) for a in start]
    found, expected, start = (
        np.concatenate([np.ravel(a) for a in arrays]).astype("float64")
        for arrays in (found, expected, start)
    )
    moved = np.linalg.norm(expected - start)
    assert 0 < moved < np.inf
    return np.linalg.norm(found - expected) / moved


def _rates(first, steps, halve_every):
    return [first * 0.5 ** (t // (halve_every or steps)) for t in range(steps)]


def _torch_parameters(weights):
    import torch

    return [torch.nn.Parameter(torch.tensor(w)) for w in weights]


def _step_torch(optimizer, params, grads):
    import torch

    for param, grad in zip(params, grads, strict=True):
        param.grad = torch.tensor(grad)
    optimizer.step()


def _chainer_link(weights):
    import optfactory.backends.chainer  # noqa: F401, I001
    import chainer

    link, params = chainer.Link(), [chainer.Parameter(w.copy()) for w in weights]
    with link.init_scope():
        for index, param in enumerate(params):
            setattr(link, f"p{index}", param)
    return link, params


def _step_chainer(optimizer, params, grads):
    for param, grad in zip(params, grads, strict=True):
        param.grad = grad.copy()
    optimizer.update()


def run_ours(name, options, weights, grads, backend="numpy", engine="auto", halve_every=None):
    recipe = {"optimizer": {"name": name, **options}}
    if halve_every:
        recipe["schedule"] = {"name": "step", "step_size": halve_every, "gamma": 0.5}
    if backend == "pytorch":
        params = _torch_parameters(weights)
        optimizer = optfactory.build(recipe, params, engine=engine)
        for step in grads:
            _step_torch(optimizer, params, step)
        return [param.detach().numpy() for param in params]
    if backend == "chainer":
        link, params = _chainer_link(weights)
        optimizer = optfactory.build(recipe, link, engine=engine)
        for step in grads:
            _step_chainer(optimizer, params, step)
        return [param.array for param in params]
    arrays = {f"p{index}": w.copy() for index, w in enumerate(weights)}
    optimizer = optfactory.build(recipe, arrays, backend=backend, engine=engine)
    for step in grads:
        optimizer.step(dict(zip(arrays, step, strict=True)))
    return list(arrays.values())


def run_torch(name, options, weights, grads, halve_every=None):
    import torch

    # torch.optim keeps NAdam's momentum product in the default dtype.
    before = torch.get_default_dtype()
    params = _torch_parameters(weights)
    torch.set_default_dtype(params[0].dtype)
    try:
        optimizer = getattr(torch.optim, name)(params, **options)
        rates = _rates(optimizer.defaults["lr"], len(grads), halve_every)
        for rate, step in zip(rates, grads, strict=True):
            optimizer.param_groups[0]["lr"] = rate
            _step_torch(optimizer, params, step)
    finally:
        torch.set_default_dtype(before)
    return [param.detach().numpy() for param in params]


def run_chainer(name, options, weights, grads, halve_every=None):
    """`weight_decay` among the options is Chainer's `WeightDecay` hook."""
    link, params = _chainer_link(weights)
    import chainer

    options = dict(options)
    decay = options.pop("weight_decay", 0)
    optimizer = getattr(chainer.optimizers, name)(**options).setup(link)
    if decay:
        optimizer.add_hook(chainer.optimizer_hooks.WeightDecay(decay))
    key = "alpha" if isinstance(optimizer, chainer.optimizers.Adam) else "lr"
    rates = _rates(getattr(optimizer, key, 1.0), len(grads), halve_every)
    for rate, step in zip(rates, grads, strict=True):
        setattr(optimizer, key, rate)
        _step_chainer(optimizer, params, step)
    return [param.array for param in params]


@cache
def _optax_loop(name, rates, **options):
    """Compiling takes longer than running, so equal options share one function."""
    import jax
    import optax

    transform = optax.chain(
        optax.add_decayed_weights(options.pop("coupled_decay", 0.0)),
        getattr(optax, name)(lambda count: jax.numpy.asarray(rates)[count], **options),
    )

    def update(carry, step):
        params, state = carry
        increments, state = transform.update(step, state, params)
        return (optax.apply_updates(params, increments), state), None

    def run(params, stacked):
        return jax.lax.scan(update, (params, transform.init(params)), stacked)[0][0]

    return jax.jit(run)


def run_optax(name, options, weights, grads, halve_every=None):
    """`coupled_decay` among the options is added to the gradients first."""
    import jax

    options = dict(options)
    rates = tuple(_rates(options.pop("learning_rate"), len(grads), halve_every))
    stacked = [np.stack(stream) for stream in zip(*grads, strict=True)]
    with jax.enable_x64(weights[0].dtype == "float64"):
        return [np.asarray(w) for w in _optax_loop(name, rates, **options)(weights, stacked)]


def run_keras(name, options, weights, grads, halve_every=None):
    import keras

    variables = [keras.Variable(w) for w in weights]
    optimizer = getattr(keras.optimizers, name)(**options)
    rates = _rates(optimizer.get_config()["learning_rate"], len(grads), halve_every)
    for rate, step in zip(rates, grads, strict=True):
        optimizer.learning_rate = rate
        optimizer.apply([keras.ops.convert_to_tensor(g) for g in step], variables)
    return [variable.numpy() for variable in variables]


def run_mlx(name, options, weights, grads, halve_every=None):
    import mlx.core as mx
    import mlx.optimizers

    params = {f"p{index}": mx.array(w) for index, w in enumerate(weights)}
    optimizer = getattr(mlx.optimizers, name)(**options)
    rates = _rates(options["learning_rate"], len(grads), halve_every)
    for rate, step in zip(rates, grads, strict=True):
        optimizer.learning_rate = rate
        tree = {key: mx.array(g) for key, g in zip(params, step, strict=True)}
        params = optimizer.apply_gradients(tree, params)
    return [np.array(w) for w in params.values()]


def master_weights(weights, codes, dtype):
    """16-bit weights, with what their int16 `compensation` adds."""
    weights, codes = np.asarray(weights, "float32"), np.asarray(codes, "int32")
    if dtype == "bfloat16":
        return (weights.view("int32") + codes * (weights != 0)).view("float32")
    toward = np.where(codes < 0, -np.inf, np.inf).astype("float16")
    spacing = np.abs(np.nextafter(weights.astype("float16"), toward) - weights)
    return (weights + codes / 2**16 * spacing).astype("float32")
