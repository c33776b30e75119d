"""What a state file holds of `param_groups`, and of keys that others put in `state`."""

from collections.abc import Callable, Mapping
from typing import Any

import torch

from optfactory.backends.declaration import Snapshot
from optfactory.backends.extras import is_plain, packed, unpacked
from optfactory.backends.pytorch.groups import METADATA, read, scheduled_value, write
from optfactory.backends.pytorch.membership import Membership
from optfactory.backends.pytorch.scales import next_floor
from optfactory.core.hyperparameters import refuse_departures, restored
from optfactory.recipe.groups import Group


def completed(run: Membership, snapshot: Snapshot) -> Snapshot:
    """Add the groups, and the state that belongs to no parameter."""
    snapshot.ordered = True
    for reader, group, names in zip(run.readers(), run.param_groups, run.names, strict=True):
        # Any other object, such as a function, was given when building and will be again.
        keys = {key: value for key, value in reader.others(group).items() if is_plain(value)}
        metadata = {key: reader.metadata[key] for key in ("scheduled", "lr_factor")}
        # The parameters' own rate holds any scale that the group's does not yet.
        saved = {"keys": keys, "ours": metadata, "lr": float(group["lr"]), "floor": run.floor}
        saved |= {"rate_yielded": True} if run.rate_yielded else {}
        snapshot.groups.append((list(names), packed(run.library, saved)))
    snapshot.shared_extras = packed(run.library, _others(run))
    return snapshot


def _others(run: Membership) -> dict[Any, Any]:
    return {key: value for key, value in run.state.items() if not torch.is_tensor(key)}


def staged_groups(
    run: Membership, snapshot: Snapshot, scheduled: Mapping[str, float]
) -> Callable[[], None]:
    """As `EagerRun.staged_options`."""
    run.follow_names()
    by_name = {name: saved for names, saved in snapshot.groups for name in names}
    staged, floor, yielded = [], None, False
    for reader, group, names in zip(run.readers(), run.param_groups, run.names, strict=True):
        new, options = dict(group), {name: snapshot.options.get(name, {}) for name in names}
        rates = [own["lr"] for own in options.values() if "lr" in own]
        if found := next(filter(None, map(by_name.get, names)), None):
            saved = unpacked(run.library, found, None)
            outdated = {key for key, value in reader.others(group).items() if is_plain(value)}
            new = {key: x for key, x in group.items() if key not in outdated} | saved["keys"]
            new[METADATA], floor = reader.metadata | saved["ours"], saved["floor"]
            yielded = saved.get("rate_yielded", False)
            scale = rates[0] / saved["lr"] if rates and saved["lr"] else 1.0
        else:  # Release 0.1.0 saved the rate without the key.
            scale = 1.0 if snapshot.framework == run.framework else group.get("lr_scale", 1.0)
        fixed = {"lr": saved["lr"]} if found else {}
        own = new[METADATA]
        driven = [option for option in own["scheduled"] if not (yielded and option == "lr")]
        fixed |= {option: scheduled_value(own, option, scheduled) for option in driven}
        current = {option: float(read(reader.rule, new, option)) for option in reader.rule.numbers}
        # Each group here has values of its own to follow.
        alone = {Group(reader.spec, frozenset(current), scale): names}
        fitted, departures = restored(run.recipe, alone, options, current, fixed)
        refuse_departures(departures)
        for option, value in (fitted | fixed).items():
            write(reader.rule, new, option, value)
        staged.append(new)
    others = unpacked(run.library, snapshot.shared_extras, None) or {}

    def commit() -> None:
        for reader, group, new in zip(run.readers(), run.param_groups, staged, strict=True):
            for option in reader.rule.numbers:  # Its owner may go on changing a tensor in place.
                if torch.is_tensor(tensor := read(reader.rule, group, option)):
                    write(reader.rule, new, option, tensor.fill_(read(reader.rule, new, option)))
            group.clear()
            group.update(new)
        rates = [float(group["lr"]) for group in run.param_groups]
        run.floor = next_floor(run.param_groups, rates) if floor is None else floor
        run.rate_yielded = yielded
        for key in _others(run):
            del run.state[key]
        run.state.update(others)

    return commit
