"""What a state file holds of `param_groups`, and of keys that others put in `state`."""

from collections.abc import Callable, Mapping
from typing import TYPE_CHECKING, Any

import torch

from optfactory.backends.declaration import Snapshot
from optfactory.backends.eager import cannot_hold
from optfactory.backends.extras import is_plain, packed, unpacked
from optfactory.backends.pytorch.groups import OURS, read, scheduled_value, write

if TYPE_CHECKING:
    from optfactory.backends.pytorch.run import TorchRun


def completed(run: "TorchRun", snapshot: Snapshot) -> Snapshot:
    """Add the groups, and the state that belongs to no parameter."""
    snapshot.ordered = True
    for reader, group in zip(run.readers(), run.param_groups, strict=True):
        # Any other object, such as a function, was given when building and will be again.
        keys = {key: value for key, value in reader.others(group).items() if is_plain(value)}
        keys[OURS] = {key: reader.ours[key] for key in ("scheduled", "lr_factor")}
        snapshot.groups.append((list(group["param_names"]), packed(run.library, keys)))
    if others := {key: value for key, value in run.state.items() if not torch.is_tensor(key)}:
        snapshot.shared_extras = packed(run.library, others)
    return snapshot


def staged_groups(
    run: "TorchRun", snapshot: Snapshot, scheduled: Mapping[str, float]
) -> Callable[[], None]:
    """As `EagerRun.staged_options`."""
    saved_keys = {name: keys for names, keys in snapshot.groups for name in names}
    staged: list[tuple[dict[str, Any], dict[Any, Any]]] = []
    for reader, group in zip(run.readers(), run.param_groups, strict=True):
        names, new = group["param_names"], dict(group)
        if found := next(filter(None, map(saved_keys.get, names)), None):
            keys = unpacked(run.library, found, None)
            outdated = {key for key, value in reader.others(group).items() if is_plain(value)}
            new = {key: value for key, value in group.items() if key not in outdated} | keys
            new[OURS] = reader.ours | keys[OURS]
        saved = [(name, snapshot.options[name]) for name in names if snapshot.options.get(name)]
        for option in reader.rule.numbers:
            values = [(name, own[option]) for name, own in saved if option in own]
            if option in new[OURS]["scheduled"]:
                write(reader.rule, new, option, scheduled_value(new[OURS], option, scheduled))
            elif values and values[0][1] != read(reader.rule, new, option):
                write(reader.rule, new, option, values[0][1])
            for name, value in values:
                if not run.is_same(option, value, float(read(reader.rule, new, option))):
                    raise cannot_hold(name, {option: value})
        staged.append((group, new))
    others = unpacked(run.library, snapshot.shared_extras, None) or {}

    def commit() -> None:
        for group, new in staged:
            group.clear()
            group.update(new)
        for key in [key for key in run.state if not torch.is_tensor(key)]:
            del run.state[key]
        run.state.update(others)

    return commit
