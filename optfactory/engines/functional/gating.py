"""Let an update that may be skipped write its slots in place.

A slot is then stored as `where(moves, new, old)`. If the increment reads `new`, XLA computes that
again from `old`, and so copies every slot before it overwrites it. MLX splits the update into more
kernels. The increment counts only where `moves` holds, so it may as well read what is stored.
A derivative may not: its factor of zero would meet the infinite slope of a root at an unused slot.
"""

from collections.abc import Mapping
from operator import is_

from optfactory.engines.functional.operands import Operand
from optfactory.rules import Array


def gated(
    moves: Operand, increment: Array, new: Mapping[str, Array], old: Mapping[str, Operand]
) -> tuple[Array, dict[str, Array], set[str]]:
    """A rule's results, traced again from the stored values of the slots that are in `old`.

    The last item names the slots whose new values have the `where` in them.
    """
    names = {id(new[k]): k for k in old if k in new and _is_computed_like(new[k], old[k])}
    done: dict[int, Array] = {}
    stored: dict[str, Array] = {}

    def again(x: Array) -> Array:
        if not (isinstance(x, Operand) and x.made_by):
            return x
        if id(x) not in done:
            method, *before = x.made_by
            after = [again(argument) for argument in before]
            done[id(x)] = x if all(map(is_, after, before)) else method(*after)
            if name := names.get(id(x)):
                stored[name] = x.trace.call("where", moves, done[id(x)], old[name])
                done[id(x)] = x.trace.call("unless_differentiated", stored[name], done[id(x)])
        return done[id(x)]

    increment, new = again(increment), {name: again(x) for name, x in new.items()}
    return increment, new | stored, set(stored)


def _is_computed_like(new: Array, old: Operand) -> bool:
    is_computed = isinstance(new, Operand) and bool(new.made_by)
    return is_computed and (new.shape, new.dtype) == (old.shape, old.dtype)
