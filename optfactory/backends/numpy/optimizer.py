"""The optimizer for plain NumPy arrays."""

from collections.abc import Mapping, Sequence
from dataclasses import replace
from functools import cached_property
from typing import Any

import numpy as np

from optfactory.backends.attributes import read_attribute
from optfactory.backends.declaration import Snapshot
from optfactory.backends.eager_slots import GroupedSlots
from optfactory.backends.extras import packed, unpacked
from optfactory.backends.grouped import GroupedRun
from optfactory.backends.numpy.arrays import ARRAYS, as_array, check_writeable
from optfactory.engines.in_place.compensation import unpack_remainder
from optfactory.engines.in_place.roster import FlatGroups
from optfactory.errors import TargetError, shown, unknown
from optfactory.recipe.model import Recipe
from optfactory.recipe.parameters import ParameterInfo, merge_tied


def describe(target: Any) -> list[ParameterInfo]:
    """List a dict's arrays. One array under two names is one tied parameter."""
    if not isinstance(target, Mapping) or not target:
        raise TargetError(
            f"The numpy backend needs a dict of names to arrays, not {shown(target)}."
        )
    for name, array in target.items():
        if not isinstance(name, str) or not isinstance(array, np.ndarray):
            raise TargetError(
                f"The numpy backend needs a flat dict of names to arrays, and {name!r} holds a "
                f"{type(array).__name__}."
            )
    found = ((array, ParameterInfo(name, array.shape)) for name, array in target.items())
    return merge_tied(found)[1]


def _summed(name: str, total: Any, other: str, share: Any) -> Any:
    """Add a tied parameter's gradients, which `+` alone would broadcast."""
    if total is None:
        return share
    if ARRAYS.as_rows(total) is None or ARRAYS.as_rows(share) is None:  # Two sparse ones stay so.
        total, share = as_array(name, total), as_array(other, share)
    if not hasattr(total, "shape") or total.shape != getattr(share, "shape", None):
        raise TargetError(
            f"{name!r} and {other!r} are tied, so their gradients must be arrays of one shape."
        )
    return total + share


class NumpyRun(GroupedRun):
    framework = "numpy"
    library = ARRAYS

    def __setstate__(self, state: dict[str, Any]) -> None:
        super().__setstate__(state)
        if "compensation" not in vars(self.recipe):  # Release 0.1.0 pickled it.
            self.recipe = replace(self.recipe)
            for own in self.state.values():
                unpack_remainder(own)

    def __init__(self, recipe: Recipe, params: Mapping[str, Any], engine: str) -> None:
        super().__init__(recipe, engine)
        self.params = params
        self.state: dict[str, dict[str, Any]] = {}
        self.assign(describe(params))
        self.tied = {other: info.name for info in self.all_infos for other in info.other_names}
        self.known = frozenset(params)
        for group in self.group_tensors():
            for name, param, state in zip(group.names, group.params, group.states, strict=True):
                check_writeable(name, param)
                self.allocate(group.settings, name, param, state, group.layouts[name])
        self.check_engine()

    def assign(self, infos: Sequence[ParameterInfo]) -> None:
        super().assign(infos)
        vars(self).pop("_ordered", None)
        for info in self.infos():
            self.state.setdefault(info.name, {})

    @cached_property
    def _ordered(self) -> list[str]:
        return [self.all_infos[position].name for position in self.order]

    def snapshot(self, state: Any) -> Snapshot:
        others = {key: value for key, value in self.state.items() if key not in self.known}
        return replace(super().snapshot(state), shared_extras=packed(self.library, others))

    def restore(self, snapshot: Snapshot, state: Any) -> None:
        others = unpacked(self.library, snapshot.shared_extras, None) or {}
        super().restore(snapshot, state)
        for key in self.state.keys() - self.known:
            del self.state[key]
        self.state.update(others)

    def slots(self, state: Any) -> GroupedSlots:
        return _Slots(self)

    def group_tensors(self, grads: Mapping[str, Any] | None = None) -> FlatGroups:
        names = self._ordered
        params, grad, state = self.params.__getitem__, (grads or {}).get, self.state.__getitem__
        return self.flat_groups([*map(params, names)], [*map(state, names)], [*map(grad, names)])


class _Slots(GroupedSlots):
    _run: NumpyRun

    def at(self, position: int) -> tuple[Any, Any, dict[str, Any]]:
        name = self._run.all_infos[position].name
        return self._run.params[name], self._run.params[name], self._run.state[name]


class Optimizer:
    """Updates a dict of arrays in place. Its hyperparameters are attributes: `opt.lr = 0.1`."""

    optfactory_run: NumpyRun

    def __init__(self, recipe: Recipe, params: Mapping[str, Any], engine: str) -> None:
        vars(self)["optfactory_run"] = NumpyRun(recipe, params, engine)

    @property
    def state(self) -> dict[str, dict[str, Any]]:
        """Each parameter's state, by name."""
        return self.optfactory_run.state

    def step(self, grads: Mapping[str, Any]) -> None:
        """Take one step. A parameter whose gradient is absent or None is left alone."""
        run = self.optfactory_run
        if not isinstance(grads, (dict, Mapping)):
            raise TargetError(f"Expected a dict of names to gradients, got {shown(grads)}.")
        if not run.known.issuperset(grads):
            name = next(name for name in grads if name not in run.known)
            raise TargetError(str(unknown("parameter", name, run.known)))
        if not run.params.keys() >= run.known:
            raise TargetError(f"{min(run.known - run.params.keys())!r} has left the parameters.")
        if run.tied:
            grads = dict(grads)
            for other, name in run.tied.items():
                if (share := grads.pop(other, None)) is not None:
                    grads[name] = _summed(name, grads.get(name), other, share)
        run.step(run.group_tensors(grads))

    def __setstate__(self, state: dict[str, Any]) -> None:
        vars(self).update(state)
        if self.optfactory_run.evaluating == "loaded":
            self.optfactory_run.put_back_due(self.optfactory_run.kept)

    def __getattr__(self, spelling: str) -> Any:
        return read_attribute(self, spelling, lambda name: self.optfactory_run.options[name])

    def __setattr__(self, spelling: str, value: Any) -> None:
        self.optfactory_run.set_option(spelling, value)

    def __repr__(self) -> str:
        run = self.optfactory_run
        values = ", ".join(f"{name}={value}" for name, value in run.options.items())
        return f"{run.recipe.optimizer.name}({values})"
