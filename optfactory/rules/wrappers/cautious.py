"""Cautious updates."""

from dataclasses import replace

from optfactory.rules import Array, Namespace, Rule, Values, Wrapper, with_adjusted_step


def wrap(rule: Rule, o: Values) -> Rule:
    """
    keep = 1 where the rule's step goes against g, and else 0
    w += step * keep / max(mean(keep), 0.001)   (decoupled weight decay is not masked)
    """

    def masked(xp: Namespace, step: Array, grad: Array) -> Array:
        keep = xp.where(step * grad < 0, 1.0, 0.0)
        return step * keep * (1 / xp.maximum(xp.mean(keep), 1e-3))

    update = with_adjusted_step(rule.update, masked)
    return replace(rule, update=update, elementwise=False, norms_only=rule.fusable)


cautious = Wrapper(
    summary="Step only where the step and the gradient agree (Liang et al., 2024).", wrap=wrap
)
