"""The optimizer's part of a `.keras` or weights file: its variables, and a record of their run.

Keras matches variables by their number alone, which says little of state that is packed.
"""

import json
import warnings
from collections.abc import Mapping, Sequence
from dataclasses import replace
from typing import Any

import keras
import numpy as np

from optfactory.backends.evaluation import FINGERPRINT, TRAINING
from optfactory.backends.keras.layout import Layout
from optfactory.backends.keras.parameters import find_variables
from optfactory.backends.keras.run import KerasRun
from optfactory.backends.traced import TracedUpdate
from optfactory.errors import OptFactoryWarning, StateError
from optfactory.recipe.differences import differences, summary
from optfactory.recipe.former import warn_of_former_reading

RECORD = "optfactory"


def save(run: KerasRun, store: Any) -> None:
    """Add the record to a store that holds the variables."""
    record: dict[str, Any] = {"recipe": run.recipe.to_dict(), "numbers": run.numbers}
    if run.state:
        record |= {**run.layout_to_save().to_config(), "arrays": _arrays(run.update)}
    if kept := run.kept_on_host():
        marks = record[FINGERPRINT] = {}
        for position, info in enumerate(run.layout_to_save().present(run.update.infos)):
            if info.name in kept:
                store[f"{TRAINING}{position}"] = kept[info.name][TRAINING]
                marks[position] = kept[info.name][FINGERPRINT]
    store[RECORD] = np.frombuffer(json.dumps(record).encode(), np.uint8)


def load(run: KerasRun, store: Any) -> int:
    """Resume from a store, and return how many variables it holds; or warn, and return 0.

    A weights file also serves to start another run, so state that does not fit is no error.
    """
    keys = set(store.keys())
    record = json.loads(np.asarray(store[RECORD]).tobytes()) if RECORD in keys else {}
    values = [store[str(index)] for index in range(sum(key.isdigit() for key in keys))]
    recipe = run.recipe.to_dict()
    changed = summary(differences(record.get("recipe", recipe), recipe))
    layout = _fitting_layout(run, record, values, same_recipe=not changed)
    if layout is None:
        _warn(
            "Skipping variable loading: the weights are loaded and the optimizer's state is not, "
            f"which suits fine-tuning. {changed or _other_causes(values)}. To resume, build "
            "the optimizer as the saved run did, or use save_state and load_state."
        )
        return 0
    _restore(run, layout, values, with_rate=not changed)
    _load_training_weights(run, store, record.get(FINGERPRINT, {}))
    if changed:
        _warn(f"The state was saved under another recipe, and this one applies: {changed}.")
    else:
        run.set_numbers({k: x for k, x in record.get("numbers", {}).items() if k in run.numbers})
    if run.state and run.layout.former:
        warn_of_former_reading()
    return len(values)


def _load_training_weights(run: KerasRun, store: Any, marks: Mapping[str, float]) -> None:
    """The model keeps the file's weights, to evaluate or ship, until training goes on."""
    kept = {}
    if marks:
        infos = run.layout.present(run.update.infos)
        slots = {
            infos[int(i)].name: {TRAINING: np.asarray(store[f"{TRAINING}{i}"]), FINGERPRINT: mark}
            for i, mark in marks.items()
        }
        with run.weights() as weights:
            kept = weights.unpack(slots)
    run.keep("resting" if kept else None, kept)


def set_weights(run: KerasRun, weights: Sequence[Any]) -> None:
    """Take over a value for each of `variables`, or raise with nothing changed."""
    values = [keras.ops.convert_to_numpy(weight) for weight in weights]
    as_built = run.state and [x.shape for x in values] == [v.shape for v in run.optimizer.variables]
    layout = run.layout if as_built else _fitting_layout(run, {}, values, same_recipe=True)
    if layout is None:
        raise StateError("These weights are another optimizer's: their shapes do not fit.")
    _restore(run, layout, values, with_rate=True)
    if run.layout.former and not as_built:
        warn_of_former_reading()


def _fitting_layout(
    run: KerasRun, record: Mapping[str, Any], values: Sequence[Any], same_recipe: bool
) -> Layout | None:
    """The layout under which the saved values are this optimizer's, if there is one."""
    first = len(run.optimizer.variables) - len(run.state)
    shapes = [value.shape for value in values[first:]]
    if len(values) < first or any(value.shape for value in values[:first]):
        return None
    if not shapes:  # It was saved before it was built.
        return replace(run.layout, former=False) if run.state else Layout([])
    if run.state:
        own = run.layout
    elif run.target is not None:
        own = run.layout_of(find_variables(run.target)[0])
    else:
        return None
    layout = replace(own, former=True)  # Release 0.1.0 wrote no record.
    if "layout" in record:
        saved = Layout.from_config(record)
        if replace(saved, absent=()).trains_as(replace(own, absent=())):
            layout = replace(own, former=saved.former, sharded=saved.sharded)
        elif same_recipe and saved.trains_as(own):
            layout = saved
        else:
            return None
        if layout.present(layout.dtypes) != own.present(own.dtypes):
            return None
    update = layout.plan(run.recipe)[1]
    fits = shapes == [spec.shape for spec in update.specs.values()]
    return layout if fits and record.get("arrays") in (None, _arrays(update)) else None


def _restore(run: KerasRun, layout: Layout, values: Sequence[Any], with_rate: bool) -> None:
    optimizer = run.optimizer
    if layout.infos:
        run.change_layout(layout)
    first = len(optimizer.variables) - len(run.state)
    for variable, value in zip(optimizer.variables[: first if with_rate else 1], values):  # noqa: B905
        variable.assign(value)
    if run.state:
        specs = run.update.specs.values()
        state = values[first:] or [np.full(x.shape, x.initial, x.dtype) for x in specs]
        run.write(None, dict(zip(run.state, state, strict=True)), {})


def _arrays(update: TracedUpdate) -> Any:
    """The names of the state's arrays, and the variables that share each."""
    return [list(update.specs), [list(bucket.positions) for bucket in update.buckets]]


def _other_causes(values: Sequence[Any]) -> str:
    return (
        f"The file holds {'another' if values else 'no'} state here: it was saved with another "
        "optimizer or none, other trainable variables, or a LossScaleOptimizer on one side only"
    )


def _warn(message: str) -> None:
    warnings.warn(message, OptFactoryWarning, stacklevel=4)
