import mlx.core as mx
import numpy as np

import optfactory as of


def test_a_complex_weight_trains_as_two_reals():
    def loss(real, imag):
        return ((real - 1) ** 2 + (imag + 2) ** 2).sum()

    def trained(weight, parts):
        params = {"w": weight}
        opt = of.build("adam", params, lr=0.1)
        for _ in range(5):
            opt.update(params, mx.grad(lambda x: loss(*parts(x["w"])))(params))
        return np.array(params["w"])

    found = trained(mx.array([3 + 1j]), lambda w: (mx.real(w), mx.imag(w)))
    expected = trained(mx.array([3.0, 1.0]), lambda w: (w[0], w[1]))
    np.testing.assert_allclose(found.view("float32"), expected, rtol=1e-6)
