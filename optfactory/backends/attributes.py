"""The main optimizer's options as attributes of a framework's optimizer, under any spelling."""

from collections.abc import Callable
from typing import Any


def options_named(optimizer: Any, attribute: str) -> tuple[str, ...]:
    """The options that an attribute stands for: none, one or, for `betas`, several."""
    run = vars(optimizer).get("optfactory_run")
    if run is None:  # The optimizer is being built or copied.
        return ()
    rule = run.recipe.optimizer.rule
    if attribute in rule.spellings:
        return (rule.spellings[attribute],)
    return tuple(rule.betas) if attribute == "betas" else ()


def read_attribute(optimizer: Any, attribute: str, read: Callable[[str], Any]) -> Any:
    """Serve an optimizer's `__getattr__`. `read` returns one option's value."""
    values = tuple(map(read, options_named(optimizer, attribute)))
    if not values:
        raise AttributeError(f"This optimizer has no attribute {attribute!r}.")
    return values if attribute == "betas" else values[0]
