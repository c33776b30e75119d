"""Lookahead."""

from dataclasses import replace

from optfactory.rules import (
    Array,
    Count,
    Namespace,
    Number,
    Rule,
    Slot,
    Switch,
    Update,
    Values,
    Wrapper,
    moved,
)


def wrap(rule: Rule, o: Values) -> Rule:
    """
    After every k-th update:  slow += alpha * (w - slow),  w = slow    (slow starts as the first w)
    The weights to evaluate are the slow ones, unless the rule has its own.
    """

    def update(xp: Namespace, grad: Array, param: Array, state: Values, h: Values) -> Update:
        increment, new = rule.update(xp, grad, param, state, h)
        syncs, slow = state.fast_steps + 1 >= o.k, state.slow_weights
        alpha = xp.where(h.t > o.k, o.alpha, 1.0) if o.copy_first else o.alpha
        back = xp.finite(slow - moved(xp, param, increment, h))
        slow = xp.where(syncs, slow - alpha * back, slow)
        return xp.where(syncs, xp.finite(slow - param), increment), {
            **new,
            "slow_weights": slow,
            "fast_steps": xp.where(syncs, 0.0, state.fast_steps + 1),
        }

    state = {**rule.state, "slow_weights": Slot(weights=True), "fast_steps": Slot(scalar=True)}
    return replace(rule, update=update, state=state, eval_weights=rule.eval_weights or slow_weights)


def slow_weights(xp: Namespace, param: Array, state: Values, h: Values) -> Array:
    return state.slow_weights


lookahead = Wrapper(
    summary="Take k steps, then go part of the way back (Zhang et al., 2019).",
    wrap=wrap,
    options={
        "k": Count(5, "Updates between two steps of the slow weights.", low=1, high=2**24),
        "alpha": Number(0.5, "Share of the way that the slow weights go.", high=1),
        "copy_first": Switch(False, "Start from the weights after k updates, as timm does."),
    },
)
