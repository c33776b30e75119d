"""One parameter's slots in a transformation's state, found without a walk over all of it."""

from collections.abc import Callable, Mapping
from contextlib import suppress
from typing import Any

import jax

from optfactory.backends.jax.layouts import Layout
from optfactory.backends.jax.state import State, disassemble
from optfactory.backends.traced import adjustable
from optfactory.backends.traced_slots import TracedSlots
from optfactory.rules import Array


class JaxSlots(TracedSlots):
    def __init__(self, layout: Layout, state: State, store: Callable[..., Any]) -> None:
        self._layout, self._state = layout, state
        super().__init__(layout.update, self._leaf, store)

    def number(self, scalar: Array) -> Array:
        return self.copy(scalar)

    def is_zero(self, number: Any) -> bool:
        return not isinstance(number, jax.core.Tracer) and not number

    def _leaf(self, key: str) -> Array:
        spec, binding = self._update.specs[key], self._layout.binding
        with suppress(LookupError, TypeError, ValueError):
            node: Mapping[str, Any] = self._state.shared
            if spec.position is None:
                node = node[key]
            else:
                node = self._state.slots[spec.slot]
                for step in binding.keys[spec.position]:
                    node = node[step]
            (leaf,) = jax.tree.leaves(node)
            if leaf.shape == spec.shape:
                return leaf
        # The tree has other containers than dicts and lists, or the state does not fit.
        return disassemble(binding, self._state, adjustable(self._update.recipe))[1][key]
