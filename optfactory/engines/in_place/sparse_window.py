"""Remember which rows the sparse gradients of a window have listed.

The window's sum keeps the parameter's shape, so checkpoints hold what they always do. Rows that no
gradient has listed hold -0.0 there, and listed ones never do, so a resumed run can tell them apart.
"""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field

import numpy as np

from optfactory.core.slots import GRAD_SUM, MICRO_BATCHES
from optfactory.engines.in_place.library import Library, Rows
from optfactory.engines.in_place.part import GroupTensors
from optfactory.engines.in_place.plan import Placed
from optfactory.engines.in_place.rows import RowsPart
from optfactory.errors import TargetError
from optfactory.rules import Array


@dataclass
class _Listing:
    """The rows of one sum, which `axes` indices name. With no axes, the sum is dense."""

    total: Array
    axes: int = 0
    indices: list[Array] = field(default_factory=list)
    """Flat copies, in which the indices of one row are neighbours."""


class WindowRows:
    def __init__(self, library: Library) -> None:
        self._library = library
        self._listings: dict[str, _Listing] = {}
        """By the parameter's name."""

    def add(self, groups: Sequence[GroupTensors], busy: Sequence[Placed]) -> None:
        """Note a micro-batch whose gradients are bound, and about to be added to the sums."""
        sparse = {id(x.members[0].state): x for x, _, _ in busy if isinstance(x, RowsPart)}
        for group in groups:
            lazy = group.settings.bound.lazy_rows
            if not (lazy or sparse or self._listings):
                continue
            for name, state, grad in zip(group.names, group.states, group.grads, strict=True):
                if part := sparse.get(id(state)):
                    (rows,) = part.held
                    self._add_rows(name, state, rows, lazy)
                    part.bind_grads([rows._replace(values=rows.values + 0.0)])
                elif grad is not None and (lazy or name in self._listings):
                    self._listings[name] = _Listing(state[GRAD_SUM])

    def _add_rows(self, name: str, state: dict[str, Array], rows: Rows, lazy: bool) -> None:
        total, listing, axes = state[GRAD_SUM], self._listing(name, state), len(rows.indices)
        if not float(state[MICRO_BATCHES]):
            if listing and listing.axes:
                total[tuple(self._indices(listing))] = -0.0
            else:
                self._library.assign([total], -0.0)
            listing = _Listing(total, axes)
        elif listing is None:
            listing = self._found(total, axes) if lazy else _Listing(total)
        if listing.axes == axes:
            listing.indices.append(self._library.concatenate([rows.indices.T]))
        elif listing.axes and lazy:
            raise TargetError(
                "Under lazy_rows, a parameter's gradients in one window need one sparse_dim."
            )
        else:
            listing = _Listing(total)
        self._listings[name] = listing

    def narrowed(self, group: GroupTensors) -> GroupTensors:
        """Put `Rows` in place of each sum of sparse gradients."""
        lazy = group.settings.bound.lazy_rows
        return group._replace(grads=[*self._sums(group, lazy)]) if lazy or self._listings else group

    def _sums(self, group: GroupTensors, lazy: bool) -> Iterator[Array]:
        for name, state, total in zip(group.names, group.states, group.grads, strict=True):
            listing = None if total is None else self._listing(name, state)
            if listing is None and total is not None and lazy and total.ndim > 1:
                listing = self._listings[name] = self._found(total, None)
            if listing and listing.axes:
                indices = self._indices(listing)
                shape = tuple(listing.total.shape)
                rows = Rows(indices, indices[0], shape[: listing.axes], None)
                rows = self._library.coalesced(rows)
                yield Rows(rows.indices, listing.total[rows.selector], shape, total, True)
            else:
                yield total

    def _listing(self, name: str, state: dict[str, Array]) -> _Listing | None:
        """None if the sum was made elsewhere, as a loaded one is."""
        listing = self._listings.get(name)
        return listing if listing and listing.total is state[GRAD_SUM] else None

    def _indices(self, listing: _Listing) -> Array:
        return self._library.concatenate(listing.indices).reshape(-1, listing.axes).T

    def _found(self, total: Array, axes: int | None) -> _Listing:
        """Read a sum for its rows. Without a gradient's `axes`, a missing row shows it sparse."""
        library = self._library
        if not library.can_slice(total) or 0 in total.shape:
            return _Listing(total)
        values = library.to_numpy(total)
        listed = (values != 0) | ~np.signbit(values)
        if axes is None and listed.reshape(len(listed), -1).any(1).all():
            return _Listing(total)
        for count in range(axes or 1, listed.ndim + 1):
            rest = tuple(range(count, listed.ndim))
            if np.array_equal(rows := listed.any(rest), listed.all(rest)):
                break
        flat = library.from_numpy(np.argwhere(rows).ravel(), total)
        return _Listing(total, count, [library.conform(flat, total, "int64", False)])
