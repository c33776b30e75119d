"""Decide whether named parameters can be paired, by position, with nameless ones.

Chainer and JAX sort by name, so their order need not be the model's. Comparing shapes exposes a
wrong order, unless it only swaps parameters of one shape.
"""

from collections.abc import Sequence
from itertools import chain, groupby, pairwise

from optfactory.backends.declaration import Snapshot
from optfactory.errors import StateError
from optfactory.recipe.parameters import ParameterInfo


def by_place_in_groups(saved: Snapshot, running: Snapshot) -> dict[str, str] | None:
    """The renaming that pairs nameless parameters as torch.optim does, if groups were rearranged.

    A nameless parameter is named by its position when it was added, which a move does not change.
    """
    sides = []
    for snapshot in (saved, running):
        nameless = {info.name for info in snapshot.infos if not info.named}
        sides.append([[name for name in names if name in nameless] for names, _ in snapshot.groups])
    old, new = sides
    if (
        old == new
        or [*map(len, old)] != [*map(len, new)]
        or saved.frozen.keys() != running.frozen.keys()
    ):
        return None
    return dict(zip(chain(*old), chain(*new), strict=True))


def check_positions(named: Snapshot, nameless: Snapshot) -> None:
    """Raise if another order of the named parameters would fit the nameless ones as well.

    A layer's parameters stay together. So there is no other order if their shapes differ, and
    one of those shapes is the layer's alone.
    """
    if named.ordered or (named.ordered is None and not _looks_sorted(named.infos)):
        return
    pairs = zip(named.infos, nameless.infos, strict=True)
    # A lazy parameter, on either side, fits any position.
    shapes = {a.name: None if b.shape is None else a.canonical_shape for a, b in pairs}
    alike: dict[object, list[str]] = {}
    for name, shape in shapes.items():
        alike.setdefault(shape, []).append(name)
    placed = {shape for shape, names in alike.items() if _are_one_list(names)}
    for _, members in groupby(shapes, lambda name: name.rpartition(".")[0] or name):
        layer = list(members)
        own = [shapes[name] for name in layer]
        rivals = [name for name in layer if own.count(shapes[name]) > 1]
        if rivals or placed.isdisjoint(own):
            first, second, *_ = rivals or alike[own[0]]
            raise StateError(
                "One side has no names, and the other may not list its parameters in the model's "
                f"order, so nothing tells {first!r} from {second!r}. Build on named parameters, "
                "or pass rename=, in which a nameless parameter is its position: '0', '1', ..."
            )


def _are_one_list(names: Sequence[str]) -> bool:
    """Whether the names differ only in indices, which ascend, as `0.W` and `1.W` do."""
    paths = [name.split(".") for name in names]
    patterns = {tuple(None if part.isdecimal() else part for part in path) for path in paths}
    indices = [[int(part) for part in path if part.isdecimal()] for path in paths]
    return len(patterns) == 1 and indices == sorted(indices)


def _looks_sorted(infos: Sequence[ParameterInfo]) -> bool:
    """Whether sorting could have given this order. Chainer puts a link's own parameters first."""
    for first, second in pairwise(info.name.split(".") for info in infos):
        depth = next((i for i, part in enumerate(first) if [part] != second[i : i + 1]), 0)
        own_first = len(first) == depth + 1 < len(second)
        if first[depth:] > second[depth:] and not (own_first or first[depth].isdecimal()):
            return False
    return True
