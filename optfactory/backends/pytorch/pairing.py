"""Find, in a `state_dict`, each group's saved group and each parameter's saved state."""

from collections.abc import Iterator, Mapping, Sequence
from typing import Any, NamedTuple, TypeAlias

from torch.nn.parameter import is_lazy

from optfactory.backends.pytorch.groups import METADATA, params_of
from optfactory.backends.pytorch.run import TorchRun
from optfactory.errors import StateError, shown

SavedGroup: TypeAlias = Mapping[str, Any]


class Match(NamedTuple):
    """A saved group, and a key of the saved state for each parameter. None is for no such thing."""

    group: SavedGroup | None
    keys: Sequence[Any]


def pair(run: TorchRun, saved: Mapping[str, Any]) -> list[Match]:
    """Return a match for each of the optimizer's groups."""
    groups, stored = run.param_groups, saved["param_groups"]
    sizes = [[len(group["params"]) for group in side] for side in (stored, groups)]
    if matches := _by_name(run, stored):
        return matches
    if sizes[0] == sizes[1]:
        return [Match(group, group["params"]) for group in stored]
    if METADATA not in stored[0] and (matches := _as_a_trainers(groups, saved)):
        return matches
    raise StateError(
        f"The saved groups hold {sizes[0]} parameters, and this optimizer's hold {sizes[1]}. "
        "Build it on the same groups."
    )


def _by_name(run: TorchRun, stored: Sequence[SavedGroup]) -> list[Match] | None:
    """None unless both sides have the same names. Parameters without one go by their order."""
    keys = params_of(stored)
    names = [name for group in stored for name in group.get("param_names", ())]
    real = {name for own in run.names for name in own if run.is_named(name)}
    # Distributed checkpoints use names as keys, and have put them in the groups' order already.
    if not real or len(names) != len(keys) or any(isinstance(key, str) for key in keys):
        return None
    nameless = [name for own in run.names for name in own if name not in real]
    if not real <= set(names) or len(names) != len(real) + len(nameless):
        return None
    pending = iter(nameless)
    names = [name if name in real else next(pending, "") for name in names]
    if names == [name for own in run.names for name in own]:
        return None
    by_name, remaining = dict(zip(names, keys, strict=True)), iter(names)
    by_members = {frozenset(next(remaining) for _ in group["params"]): group for group in stored}
    matches = []
    for own in run.names:
        if (group := by_members.get(frozenset(own))) is None:
            raise StateError(
                "The saved groups divide the parameters in another way: none holds just "
                f"{shown(own)}. Build the optimizer on the same groups."
            )
        matches.append(Match(group, [by_name[name] for name in own]))
    return matches


def _as_a_trainers(groups: Sequence[SavedGroup], saved: Mapping[str, Any]) -> list[Match] | None:
    """Trainers give torch.optim only what requires a gradient, in groups that may be empty."""
    stored = [group for group in saved["param_groups"] if group["params"]]
    trained = [[param for param in group["params"] if param.requires_grad] for group in groups]
    found: dict[int, tuple[SavedGroup, Any]] | None
    if [len(group["params"]) for group in stored] == [len(own) for own in trained if own]:
        places = ((group, key) for group in stored for key in group["params"])
        found = {id(param): next(places) for own in trained for param in own}
    else:
        found = _by_shape([param for own in trained for param in own], stored, saved["state"])
    if found is None:
        return None
    matches = []
    for group in groups:
        own = [found.get(id(param), (None, None)) for param in group["params"]]
        sources = list({id(source): source for source, _ in own if source}.values())
        if any(_values(source) != _values(sources[0]) for source in sources[1:]):
            return None
        matches.append(Match(sources[0] if sources else None, [key for _, key in own]))
    return matches


def _by_shape(
    params: Sequence[Any], stored: Sequence[SavedGroup], states: Mapping[Any, Any]
) -> dict[int, tuple[SavedGroup, Any]] | None:
    """Where no two saved groups share a shape, as when one holds the biases, shapes tell."""
    queues: dict[Any, tuple[SavedGroup, Iterator[tuple[Any, Any]]]] = {}
    for group in stored:
        shapes = [_shape(states.get(key, {})) for key in group["params"]]
        if None in shapes or queues.keys() & set(shapes):
            return None
        queues |= dict.fromkeys(shapes, (group, zip(shapes, group["params"], strict=True)))
    if len(params) != sum(len(group["params"]) for group in stored):
        return None
    found = {}
    for param in params:
        if is_lazy(param) or param.shape not in queues:
            return None
        group, queue = queues[param.shape]
        shape, key = next(queue, (None, None))
        if shape != param.shape:
            return None
        found[id(param)] = group, key
    return found


def _shape(state: Mapping[Any, Any]) -> Any:
    shapes = {value.shape for value in state.values() if getattr(value, "ndim", 0)}
    return shapes.pop() if len(shapes) == 1 else None


def _values(group: SavedGroup) -> dict[str, Any]:
    return {key: value for key, value in group.items() if key not in ("params", "param_names")}
