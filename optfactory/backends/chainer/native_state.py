"""How Chainer's own optimizers name a rule's slots in their snapshots."""

from optfactory.rules import Rule

VELOCITY = "momentum_buffer"
"""Chainer stores this slot with the other sign, as the move of the weights."""

_NAMES = {
    "exp_avg": "m",
    "exp_avg_sq": "v",
    "max_exp_avg_sq": "vhat",
    "sum": "h",
    "square_avg": "ms",
    VELOCITY: "v",
}
_ADADELTA = {"square_avg": "msg", "acc_delta": "msdx"}
_GRAVES = {"square_avg": "n", "grad_avg": "g"}


def native_names(rule: Rule, centered: bool) -> dict[str, str]:
    """By slot, its name in Chainer, where it has one. A `centered` RMSprop is RMSpropGraves."""
    names = _NAMES | (_ADADELTA if "acc_delta" in rule.state else {})
    if "grad_avg" in rule.state:
        names |= {VELOCITY: "delta"} | (_GRAVES if centered else {})
    return {slot: names[slot] for slot in rule.state if slot in names}
