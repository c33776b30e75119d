"""Put the weights to evaluate in place of those that training steps."""

from collections.abc import Sequence

import numpy as np

from optfactory.core.progress import Progress
from optfactory.core.slots import STEP, working_dtype
from optfactory.engines.in_place.array import seen_layout
from optfactory.engines.in_place.compact_state import expanded
from optfactory.engines.in_place.library import Library
from optfactory.engines.in_place.part import GroupTensors
from optfactory.engines.in_place.planning import fitted_state
from optfactory.rules import Array
from optfactory.rules.ieee import ieee

Kept = list[tuple[Array, Array]]
"""Parameters, each with a copy of its training weights."""


def swap_in(library: Library, groups: Sequence[GroupTensors], progress: Progress) -> Kept:
    """Overwrite the parameters that have other weights to evaluate. On an error, none changes."""
    kept: Kept = []
    try:
        for group in (group for group in groups if group.settings.rule.eval_weights):
            for row, param in enumerate(group.params):
                if float(group.states[row].get(STEP, 0)):
                    weights = _evaluated(library, group, row, progress)
                    copy = library.full(param, tuple(param.shape), library.dtype(param), 0.0)
                    library.assign([copy], library.pack_one([param]))
                    kept.append((param, copy))
                    library.assign([param], weights)
    except BaseException:
        swap_out(library, kept)
        raise
    return kept


def swap_out(library: Library, kept: Kept) -> None:
    """Bring back the training weights: the last first, since parameters may share memory."""
    for param, copy in reversed(kept):
        library.assign([param], library.pack_one([copy]))


def _evaluated(library: Library, group: GroupTensors, row: int, progress: Progress) -> Array:
    name, param, settings = group.names[row], group.params[row], group.settings
    bound, dtype = settings.bound, library.dtype(param)
    xp = library.xp.working_in(working_dtype(dtype), ieee_floats=True)
    layout, specs = seen_layout(bound, group.layouts.get(name)), bound.slots(dtype)
    stored = fitted_state(library, bound, settings.options, name, param, group.states[row], layout)
    state = {name: ieee(progress[bound.shared_key(name)]) for name in bound.shared}
    for key, x in expanded(library, name, param, stored).items():
        if specs[key].scalar:
            state[key] = ieee(float(x))
        else:
            whole = xp.astype(library.pack_one([x]), working_dtype(dtype))
            state[key] = whole if specs[key].scope == "own" else layout.to_canonical(xp, whole)
    numbers = {name: ieee(x) for name, x in settings.named_numbers().items()}
    weights = layout.to_canonical(xp, library.pack_one([param]))
    with np.errstate(all="ignore"):
        weights = bound.eval_weights(xp, dtype, weights, state, numbers | {"stack": layout.stack})
    return layout.to_stored(xp, weights)
