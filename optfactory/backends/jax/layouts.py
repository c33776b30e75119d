"""Which arrays a state holds, for each tree of parameters that a transformation meets."""

from collections.abc import Collection, Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import Any

import jax
import jax.numpy as jnp

from optfactory.backends.jax.masks import masked_groups
from optfactory.backends.jax.parameters import describe, with_paths
from optfactory.backends.jax_functions import FUNCTIONS
from optfactory.backends.traced import TracedUpdate
from optfactory.recipe.former import Reading, differ, former_reading
from optfactory.recipe.groups import assign_groups
from optfactory.recipe.model import Recipe
from optfactory.recipe.stacks import with_structure

_BOX = jax.tree_util.GetAttrKey("value")


@dataclass(frozen=True)
class Layout:
    """A state's arrays. Where `recipe.former` reads the tree otherwise, it is one of two kinds."""

    binding: "Binding"
    update: TracedUpdate
    former: bool

    @property
    def marked(self) -> bool:
        return not self.former and self.binding.former is not None

    @cached_property
    def packed(self) -> frozenset[str]:
        """The paths of the leaves that share their state arrays."""
        packs = [b for bucket in self.update.buckets for b in bucket.packs if b.packed]
        return frozenset(self.binding.paths[p] for pack in packs for p in pack.positions)


class Binding:
    """A recipe on one tree of shapes and dtypes. Sharding has no part in it."""

    def __init__(
        self,
        recipe: Recipe,
        tree: Any,
        whole: "Binding | None" = None,
        mask: Any = None,
        trains: bool = True,
    ) -> None:
        """A wrapper such as `optax.masked` passes part of the target, which is then `whole`."""
        self.treedef: Any
        leaves, self.treedef = jax.tree.flatten(tree)
        infos = describe(tree)
        paths = [path for path, _ in with_paths(tree)]
        # Linen's outer collection is optional.
        self.prefix = ".params" if all(path.startswith(".params.") for path in paths) else ""
        self.paths = [path.removeprefix(self.prefix) for path in paths]
        self.keys = [
            [getattr(key, "key", getattr(key, "idx", None)) for key in path if key != _BOX]
            for path, _ in jax.tree_util.tree_leaves_with_path(tree)
        ]
        """What indexes each leaf, in a tree of dicts and lists."""
        self._recipe, self._dtypes = recipe, [jnp.result_type(leaf) for leaf in leaves]
        self._shapes = [jnp.shape(leaf) for leaf in leaves]
        self._layouts: dict[tuple[bool, Collection[str]], Layout] = {}
        self.current: Reading
        self.former: Reading | None
        known = {x.name: (i, x.shape) for i, x in enumerate(whole.current[0] if whole else ())}
        if whole and all(x.name in known and known[x.name][1] == x.shape for x in infos):
            positions = [known[info.name][0] for info in infos]
            self.current = _part(whole.current, positions)
            former = whole.former and _part(whole.former, positions)
            self.former = former if former and differ(recipe, former, self.current) else None
        elif not (infos and trains):
            self.current, self.former = (infos, [None] * len(infos)), None
        elif mask is not None:
            infos = with_structure(recipe, infos)
            self.current, self.former = (infos, masked_groups(recipe, infos, mask, tree)), None
        else:
            infos = with_structure(recipe, infos)
            self.current = infos, assign_groups(recipe, infos)
            self.former = former_reading(recipe, *self.current)

    def abstract_tree(self) -> Any:
        return self.treedef.unflatten(map(jax.ShapeDtypeStruct, self._shapes, self._dtypes))

    def layout(self, former: bool = False, apart: frozenset[str] = frozenset()) -> Layout:
        """Release 0.1.0 packed no sharded leaf: `apart` holds their paths in one of its states."""
        reading = self.former if former and self.former else self.current
        key = reading is not self.current, apart
        if key not in self._layouts:
            # Counters and random keys may sit among the weights.
            floats = [jnp.issubdtype(dtype, jnp.inexact) for dtype in self._dtypes]
            update = TracedUpdate(
                self._recipe,
                reading[0],
                [str(dtype) for dtype in self._dtypes],
                FUNCTIONS,
                groups=[g if ok else None for g, ok in zip(reading[1], floats, strict=True)],
                apart={i for i, path in enumerate(self.paths) if path in apart},
            )
            self._layouts[key] = Layout(self, update, key[0])
        return self._layouts[key]


def _part(reading: Reading, positions: Sequence[int]) -> Reading:
    return [reading[0][i] for i in positions], [reading[1][i] for i in positions]
