"""An exponential moving average of the weights."""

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
    ema = decay * ema + (1 - decay) * w         (w after the update; ema starts as the first w)
    If the rule has its own weights to evaluate, those are averaged.
    With warmup, the decay is at most (1 + t) / (10 + t), and with warmup_power 1 - t^-power.
    With lag, w is that share of the way back to the weights before the update.
    After every overwrite_every updates, w = ema.
    """

    def update(xp: Namespace, grad: Array, param: Array, state: Values, h: Values) -> Update:
        increment, new = rule.update(xp, grad, param, state, h)
        share = xp.maximum(1 - o.decay, 9 / (10 + h.t)) if o.warmup else 1 - o.decay
        if o.warmup_power is not None:
            share = xp.maximum(share, h.t**-o.warmup_power)
        if o.copy_first:
            share = xp.where(h.t > 1, share, 1.0)
        weights = moved(xp, param, increment, h)
        if rule.eval_weights:
            weights = rule.eval_weights(xp, weights, Values(**vars(state) | new), h)
        if o.lag:
            before = rule.eval_weights(xp, param, state, h) if rule.eval_weights else param
            weights = weights - xp.where(h.t > 1, o.lag, 0.0) * xp.finite(weights - before)
        new = {**new, "ema": state.ema + share * (weights - state.ema)}
        if o.overwrite_every:
            is_due = state.ema_steps + 1 >= o.overwrite_every
            increment = xp.where(is_due, xp.finite(new["ema"] - param), increment)
            new["ema_steps"] = xp.where(is_due, 0.0, state.ema_steps + 1)
        return increment, new

    state = {**rule.state, "ema": Slot(weights=True)}
    if o.overwrite_every:
        state["ema_steps"] = Slot(scalar=True)
    return replace(rule, update=update, state=state, eval_weights=average)


def average(xp: Namespace, param: Array, state: Values, h: Values) -> Array:
    return state.ema


ema = Wrapper(
    summary="Keep a moving average of the weights, to evaluate and ship.",
    wrap=wrap,
    options={
        "decay": Number(0.999, "Share of the average that each update keeps.", high=1, below=True),
        "warmup": Switch(False, "Start with a low decay, which forgets the first weights sooner."),
        "warmup_power": Number(None, "Warm up as timm does, whose power is 2/3.", above=True),
        "copy_first": Switch(
            False, "Start from the weights after the first update, as Keras does."
        ),
        "lag": Number(0.0, "Weight of the values before each update, past the first.", high=1),
        "overwrite_every": Count(
            None, "Train on from the average after this many updates.", low=1, high=2**24
        ),
    },
)
