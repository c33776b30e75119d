"""DeepSpeed's Lamb runs only on a GPU, so this follows its kernel's formula in NumPy."""

import numpy as np
import pytest
from dialects.toy import load

import optfactory as of


@pytest.mark.parametrize("size", [0.0, 1e-3, 0.2, 30.0], ids=["zero", "least", "between", "most"])
@pytest.mark.parametrize("corrects", [True, False])
def test_lamb_bounds_its_ratio_and_corrects_only_its_rate(size, corrects):
    params = {"lr": 0.1, "weight_decay": 0.1, "eps": 1e-3, "max_coeff": 0.3, "min_coeff": 0.02}
    params["bias_correction"] = corrects
    recipe = load({"optimizer": {"type": "Lamb", "params": params}, "gradient_clipping": 0})
    random = np.random.default_rng(0)
    w, m, v = size * random.normal(size=6), 0.0, 0.0
    weights = {"w": w.copy()}
    optimizer = of.build(recipe, weights, engine="array")
    for t in range(1, 9):
        g = random.normal(size=6)
        m, v = 0.9 * m + 0.1 * g, 0.999 * v + 0.001 * g * g
        u = m / (np.sqrt(v) + 1e-3) + 0.1 * w
        ratio = np.clip(np.linalg.norm(w) / np.linalg.norm(u), 0.02, 0.3) if w.any() else 1
        w = w - 0.1 * (np.sqrt(1 - 0.999**t) / (1 - 0.9**t) if corrects else 1) * ratio * u
        optimizer.step({"w": g})
        np.testing.assert_allclose(weights["w"], w, rtol=1e-10)
