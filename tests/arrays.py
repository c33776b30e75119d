"""Draw and compare dicts of arrays. Chainer is imported here, so that tests need not order it."""

from importlib import import_module

import numpy as np

import optfactory.backends.chainer  # noqa: F401  Makes Chainer importable.

chainer = import_module("chainer")


def draw(shapes, seed, dtype="float64", scale=1.0):
    rng = np.random.default_rng(seed)
    return {k: np.asarray(rng.standard_normal(s) * scale, dtype) for k, s in shapes.items()}


def assert_close(actual, expected, rtol=1e-10, atol=1e-12):
    assert actual.keys() == expected.keys()
    for name in expected:
        np.testing.assert_allclose(actual[name], expected[name], rtol, atol, err_msg=name)


def assert_same(actual, expected):
    assert_close(actual, expected, 0, 0)
