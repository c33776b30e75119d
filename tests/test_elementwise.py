"""A rule that needs whole tensors must say so, since engines pack the tensors of any other."""

import jax.numpy as jnp
import keras
import numpy as np
import pytest
import torch

import optfactory as of
from optfactory.rules import Rule, learning_rate
from optfactory.testing.conformance import ConformanceError, rule_checks

USES = {
    "xp.norm": lambda xp, g: g / xp.norm(g),
    "xp.mean": lambda xp, g: g - xp.mean(g, axis=0),
    "xp.reshape": lambda xp, g: xp.reshape(g, (-1,)),
    "xp.permute_dims": lambda xp, g: xp.permute_dims(g, (0,)),
    "@": lambda xp, g: g * (xp.sqrt(1 + g**2) @ g),
    "an index": lambda xp, g: g / g[0],
    ".shape": lambda xp, g: g / g.shape[0],
    ".mean": lambda xp, g: g - g.mean(),
}
GRAD = np.array([3.0, 4.0], "float32")


def plant(direction, **declared):
    def update(xp, grad, param, state, h):
        return -h.lr * direction(xp, grad), {}

    of.register("planted", Rule(update=update, options={"lr": learning_rate(1.0)}, **declared))


def step(backend, engine, count=20):
    """One step from zero, on enough small tensors to be packed. Returns the first."""
    if backend == "jax":
        params = [jnp.zeros(2)] * count
        tx = of.build("planted", params)
        return tx.update([GRAD] * count, tx.init(params), params)[0][0]
    if backend == "keras":
        params = [keras.Variable(np.zeros(2, "float32")) for _ in range(count)]
        of.build("planted", params).apply([keras.ops.convert_to_tensor(GRAD)] * count, params)
        return params[0].numpy()
    if backend == "numpy":
        params = {f"w{index}": np.zeros(2, "float32") for index in range(count)}
        of.build("planted", params, engine=engine).step(dict.fromkeys(params, GRAD))
        return params["w0"]
    params = [torch.nn.Parameter(torch.zeros(2)) for _ in range(count)]
    for param in params:
        param.grad = torch.tensor(GRAD)
    of.build("planted", params, engine=engine).step()
    return params[0].detach()


EAGER = [(name, engine) for name in ("numpy", "pytorch") for engine in ("auto", "fused", "array")]


@pytest.mark.parametrize("use", USES)
def test_every_backend_and_engine_refuses(use):
    plant(USES[use])
    for backend, engine in [("jax", "auto"), ("keras", "auto"), *EAGER]:
        with pytest.raises(of.OptFactoryError, match=f"uses {use}, .* set elementwise=False"):
            step(backend, engine)


@pytest.mark.parametrize("backend", ["jax", "numpy", "pytorch"])
def test_the_declaration_gives_each_tensor_its_own_norm(backend):
    plant(USES["xp.norm"], elementwise=False)
    np.testing.assert_allclose(step(backend, "array"), [-0.6, -0.8], rtol=1e-6)


@pytest.mark.parametrize("use", ["xp.mean", "xp.reshape", "xp.permute_dims", "@"])
def test_norms_only_allows_only_norms(use):
    plant(USES[use], elementwise=False, norms_only=True)
    with pytest.raises(of.OptFactoryError, match=f"uses {use}, .* not set norms_only"):
        step("jax", "auto")


def test_a_call_behind_a_framework_function_is_refused_too():
    plant(lambda xp, g: np.square(g) / xp.norm(g))
    with pytest.raises(of.OptFactoryError, match="set elementwise=False"):
        step("numpy", "array", count=1)


def test_every_check_says_so():
    plant(USES["xp.norm"])
    for check in rule_checks("planted", ["numpy", "jax"]):
        with pytest.raises(ConformanceError, match="set elementwise=False"):
            check()
