"""Compact state under a rule that needs whole tensors."""

from optfactory.core.bound_rule import BoundRule, Named
from optfactory.core.slots import BLOCK, working_dtype
from optfactory.engines.codes.coder import Coder
from optfactory.engines.in_place.blocks import Blocks
from optfactory.engines.in_place.library import Library
from optfactory.rules import Array, Namespace
from optfactory.rules.namespace import is_number


class MatrixCodes:
    """Decodes one parameter's state before the rule runs, and encodes what that has changed."""

    def __init__(
        self, library: Library, xp: Namespace, bound: BoundRule, param: Array, stored: Named
    ) -> None:
        dtype = library.dtype(param)
        self._library, self._param, self._stored = library, param, stored
        self._blocks = blocks = Blocks(library, [param], working_dtype(dtype))
        self._coder = Coder(xp, blocks.bits, bound, dtype)
        self._rows = {
            name: blocks.join([stored[name]], 1 if spec.scope == "block" else BLOCK)
            for name, spec in bound.slots(dtype).items()
            if spec.coded or spec.scope == "block"
        }

    def decoded(self) -> dict[str, Array]:
        values = self._coder.decoded(self._rows)
        return {name: self._blocks.split(x, [self._param])[0] for name, x in values.items()}

    def encoded(self, changed: Named, t: Array) -> dict[str, Array]:
        """New arrays, each like the one that it replaces."""
        library, new = self._library, {}
        own = {name: changed[name] for name in self._coder.specs if name in changed}
        rows = {k: x if is_number(x) else self._blocks.join([x]) for k, x in own.items()}
        for name, codes in self._coder.encoded(rows, self._rows, t).items():
            old = self._stored[name]
            new[name] = library.full(old, tuple(old.shape), library.dtype(old), 0)
            self._blocks.store(codes, [new[name]])
        return new
