"""Compute one parameter's weights to evaluate."""

import numpy as np

from optfactory.core.progress import Progress
from optfactory.core.slots import working_dtype
from optfactory.engines.in_place.array import seen_layout
from optfactory.engines.in_place.compact_state import expanded
from optfactory.engines.in_place.library import Library
from optfactory.engines.in_place.part import GroupTensors
from optfactory.engines.in_place.planning import fitted_state
from optfactory.rules import Array
from optfactory.rules.ieee import ieee


def evaluated(library: Library, group: GroupTensors, row: int, progress: Progress) -> Array:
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
