"""Bring each DTensor together on one rank, its owner, and hand the shards back.

Each way takes one all-to-all along each axis of the mesh, however many tensors travel.

Uses private interfaces: a DTensor's `_local_tensor`, and a strided shard's `split_factor`.
"""

import math
from collections.abc import Sequence
from itertools import chain
from typing import Any, NamedTuple

import torch
import torch.distributed as dist
from torch import Tensor

_ALIGNMENT = 8
"""Each tensor starts at a multiple of this many bytes, so that it can be viewed in its dtype."""


def gathering_order(tensor: Any) -> tuple[int, ...] | None:
    """The mesh's axes, from the one that cut the tensor last. None if it is cut in no known way.

    FSDP2 cuts what tensor parallelism has left, which its placement says by being strided.
    """
    mesh, placements = tensor.device_mesh, tensor.placements
    copied = [axis for axis, how in enumerate(placements) if how.is_replicate()]
    strided = [axis for axis, how in enumerate(placements) if hasattr(how, "split_factor")]
    plain = [axis for axis, how in enumerate(placements) if type(how).__name__ == "Shard"]
    if len(copied + strided + plain) != mesh.ndim or len(strided) > 1:
        return None
    for axis in strided:
        how = placements[axis]
        earlier = [other for other in plain if placements[other].dim == how.dim]
        fits = how.split_factor == math.prod(map(mesh.size, earlier))
        if (
            not fits
            or tensor.shape[how.dim] % how.split_factor
            or min(earlier, default=axis) < axis
        ):
            return None
    return tuple(axis for axis in (*copied, *strided, *plain[::-1]) if mesh.size(axis) > 1)


def buffer_bytes(tensor: Any) -> int:
    """How much an owner sends of this tensor: a copy for each rank that holds one."""
    placements = getattr(tensor, "placements", ())
    copies = [tensor.device_mesh.size(i) for i, how in enumerate(placements) if how.is_replicate()]
    return int(tensor.numel() * tensor.element_size() * math.prod(copies))


class _Link(NamedTuple):
    """A tensor that this rank keeps equal to one of a peer's, along one axis of the mesh."""

    peer: int
    tensor: Tensor
    gathers: bool
    scatters: bool


class Exchange:
    """Every rank must `add` the same tensors in the same order, and then `gather` and `scatter`."""

    def __init__(self, mesh: Any, order: Sequence[int], device: torch.device) -> None:
        self._mesh, self._order, self._device = mesh, order, device
        self._here: Sequence[int] = mesh.get_coordinate()
        self._shards: dict[int, list[_Link]] = {axis: [] for axis in order}
        """What this rank holds before the gather along each axis."""
        self._pieces: dict[int, list[_Link]] = {axis: [] for axis in order}
        """What it holds afterwards, as a view for each peer."""
        self._cutting: set[int] = set()

    def add(self, tensor: Any, owner: Sequence[int], returns: bool = True) -> Tensor | None:
        """On the rank at the coordinates `owner`, the tensor that `gather` will fill.

        If it `returns`, `scatter` writes it back. A plain tensor is whole on every rank.
        """
        held: Tensor = getattr(tensor, "_local_tensor", tensor)
        placements = getattr(tensor, "placements", ())
        dims = {i: how.dim for i, how in enumerate(placements) if not how.is_replicate()}
        self._cutting.update(dims)
        shape, gathered = list(tensor.shape), {}
        for axis in reversed(self._order):
            gathered[axis] = tuple(shape)
            if axis in dims:
                shape[dims[axis]] = self._span(shape[dims[axis]], axis, self._here[axis])[1]
        for axis in self._order:
            is_cut, is_owner = axis in dims, self._here[axis] == owner[axis]
            if is_cut or not is_owner:
                self._shards[axis].append(_Link(owner[axis], held, is_cut, returns))
            if not is_owner:
                return None
            held = held.new_empty(gathered[axis]) if is_cut else held
            for peer in range(self._mesh.size(axis)):
                if is_cut:
                    piece = held.narrow(dims[axis], *self._span(held.shape[dims[axis]], axis, peer))
                    self._pieces[axis].append(_Link(peer, piece, True, returns))
                elif peer != owner[axis]:
                    self._pieces[axis].append(_Link(peer, held, False, returns))
        return held

    def _span(self, length: int, axis: int, peer: int) -> tuple[int, int]:
        """The start and length of a peer's shard. As in `torch.chunk`, the last may be short."""
        full = -(-length // self._mesh.size(axis))
        start = min(peer * full, length)
        return start, min(full, length - start)

    def gather(self) -> None:
        for axis in filter(self._cutting.__contains__, self._order):
            sides = self._shards[axis], self._pieces[axis]
            self._send(axis, *([link for link in side if link.gathers] for side in sides))

    def scatter(self) -> None:
        for axis in reversed(self._order):
            sides = self._pieces[axis], self._shards[axis]
            self._send(axis, *([link for link in side if link.scatters] for side in sides))

    def _send(self, axis: int, sent: list[_Link], received: list[_Link]) -> None:
        outbox, out_sizes, outgoing = self._buffer(axis, sent)
        for view, tensor in outgoing:
            view.copy_(tensor)
        inbox, in_sizes, incoming = self._buffer(axis, received)
        dist.all_to_all_single(inbox, outbox, in_sizes, out_sizes, self._mesh.get_group(axis))
        for view, tensor in incoming:
            tensor.copy_(view)

    def _buffer(
        self, axis: int, links: list[_Link]
    ) -> tuple[Tensor, list[int], list[tuple[Tensor, Tensor]]]:
        """Bytes for these tensors, how many are each peer's, and each tensor's place in them."""
        by_peer: list[list[Tensor]] = [[] for _ in range(self._mesh.size(axis))]
        for link in links:
            by_peer[link.peer].append(link.tensor)
        sizes = [sum(map(_padded, tensors)) for tensors in by_peer]
        buffer = torch.empty(sum(sizes), dtype=torch.uint8, device=self._device)
        places, start = [], 0
        for tensor in chain(*by_peer):
            view = buffer[start : start + tensor.nbytes].view(tensor.dtype).view(tensor.shape)
            places.append((view, tensor))
            start += _padded(tensor)
        return buffer, sizes, places


def _padded(tensor: Tensor) -> int:
    return -(-tensor.nbytes // _ALIGNMENT) * _ALIGNMENT
