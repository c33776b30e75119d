"""Run a rule with an array library's own operations."""

from collections.abc import Mapping
from types import SimpleNamespace
from typing import Any

from optfactory.rules.base import Rule


def initial_state(xp: Any, rule: Rule, param: Any) -> dict[str, Any]:
    """Return a parameter's state before its first update."""
    return {"step": 0, **{name: xp.zeros_like(param) for name in rule.state}}


def apply(
    xp: Any, rule: Rule, values: Mapping[str, float], param: Any, grad: Any, state: dict[str, Any]
) -> None:
    """Update `param` and `state` in place."""
    step = state["step"] + 1
    scalars = rule.scalars(SimpleNamespace(**values), step) if rule.scalars else {}
    h = SimpleNamespace(**values, **scalars)
    increment, new = rule.update(xp, grad, param, SimpleNamespace(**state), h)
    param += increment
    state.update(new, step=step)
