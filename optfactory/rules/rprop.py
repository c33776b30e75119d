"""Rprop."""

from optfactory.options import Number, Numbers
from optfactory.rules.declaration import Convention, Rule, Slot, Update
from optfactory.rules.namespace import Array, Namespace, Values


def update(xp: Namespace, grad: Array, param: Array, state: Values, h: Values) -> Update:
    """
    s = s * (etas[1] if g * p > 0, etas[0] if g * p < 0, else 1)    (s = lr on the first update)
    s = clip(s, *step_sizes)
    p = 0 if g * p < 0, else g
    w -= s * sign(p)
    """
    agreement = grad * state.prev
    size = xp.where(h.t > 1, state.step_size, h.lr)
    factor = xp.where(agreement > 0, h.etas[1], xp.where(agreement < 0, h.etas[0], 1.0))
    size = xp.clip(size * factor, *h.step_sizes)
    grad = xp.where(agreement < 0, 0.0, grad)
    return -size * xp.sign(grad), {"prev": grad, "step_size": size}


rprop = Rule(
    summary="Steps that follow only the gradient's sign (Riedmiller and Braun, 1993).",
    update=update,
    options={
        "lr": Number(0.01, "The first step size. It is read once.", aliases=("learning_rate",)),
        "etas": Numbers(
            (0.5, 1.2),
            "Factors on a step size, for a gradient that flips its sign and one that keeps it.",
            items=(Number(0.5, above=True, high=1, below=True), Number(1.2, low=1, above=True)),
        ),
        "step_sizes": Numbers(
            (1e-6, 50.0), "The smallest and largest step size.", items=(Number(1e-6), Number(50.0))
        ),
    },
    state={"prev": Slot(), "step_size": Slot("lr", exact=True)},
    conventions={"torch": Convention()},
)
