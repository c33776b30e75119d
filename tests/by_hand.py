"""References in float64 that share no code with optfactory: torch.optim, or the paper's formula."""

import numpy as np
import torch
from numpy.linalg import norm

TORCH = {
    "sgd": ("SGD", {"lr": 1e-3, "momentum": 0.9, "nesterov": True}),
    "adam": ("Adam", {"lr": 1e-3, "weight_decay": 0.01, "amsgrad": True}),
    "adamw": ("AdamW", {"lr": 1e-3, "weight_decay": 0.1}),
    "adadelta": ("Adadelta", {"lr": 0.5, "rho": 0.9, "eps": 1e-6}),
    "adagrad": ("Adagrad", {"lr": 1e-2, "lr_decay": 1e-3, "initial_accumulator_value": 0.1}),
    "adamax": ("Adamax", {"lr": 1e-3}),
    "nadam": ("NAdam", {"lr": 1e-3}),
    "radam": ("RAdam", {"lr": 1e-3}),
    "rmsprop": ("RMSprop", {"lr": 1e-4, "momentum": 0.5, "centered": True}),
    "adafactor": ("Adafactor", {"lr": 1e-3, "weight_decay": 0.01}),
}


def adabelief(w, g, m, v, t):
    m = 0.9 * m + 0.1 * g
    v = 0.999 * v + 0.001 * (g - m) ** 2 + 1e-16
    return w - 1e-3 * m / (1 - 0.9**t) / (np.sqrt(v / (1 - 0.999**t)) + 1e-16), m, v


def lamb(w, g, m, v, t):
    m, v = 0.9 * m + 0.1 * g, 0.999 * v + 0.001 * g**2
    u = m / (1 - 0.9**t) / (np.sqrt(v / (1 - 0.999**t)) + 1e-6)
    return w - 1e-3 * norm(w) / norm(u) * u, m, v


def lars(w, g, m, v, t):
    m = 0.9 * m + 1e-3 * norm(w) / norm(g) * g
    return w - m, m, v


def lion(w, g, m, v, t):
    return w - 1e-4 * np.sign(0.9 * m + 0.1 * g), 0.99 * m + 0.01 * g, v


def muon(w, g, m, v, t):
    """The iteration is a polynomial in each singular value."""
    m = 0.95 * m + 0.05 * g
    left, s, right = np.linalg.svd((0.95 * m + 0.05 * g).reshape(len(w), -1), full_matrices=False)
    s = s / norm(s)
    for _ in range(5):
        s = 3.4445 * s - 4.775 * s**3 + 2.0315 * s**5
    step = max(1, len(w) ** 2 / w.size) ** 0.5 * (left * s @ right).reshape(w.shape)
    return w - 1e-3 * (step + 0.1 * w), m, v


FORMULAS = {formula.__name__: formula for formula in (adabelief, lamb, lars, lion, muon)}
OPTIONS = {name: options for name, (_, options) in TORCH.items()} | dict.fromkeys(FORMULAS, {})


def trained(rule, weight, grads):
    """One weight in PyTorch's layout, after a step on each gradient with the rule's `OPTIONS`."""
    weight, grads = weight.astype("float64"), [grad.astype("float64") for grad in grads]
    if rule in FORMULAS:
        m = v = 0.0
        for t, grad in enumerate(grads, 1):
            weight, m, v = FORMULAS[rule](weight, grad, m, v, t)
        return weight
    param = torch.from_numpy(weight)
    opt = getattr(torch.optim, TORCH[rule][0])([param], **OPTIONS[rule])
    for grad in grads:
        param.grad = torch.from_numpy(grad)
        opt.step()
    return weight
