"""Makes `fit` validate, save and end with the weights to evaluate, as `use_ema` ends with its.

Uses private interfaces: `ModelCheckpoint._save_model`. Keras tells an optimizer of no epochs, so
three methods are wrapped. For a recipe without such weights, they do what Keras wrote.
"""

from contextlib import ExitStack
from functools import wraps
from typing import Any

import keras
from keras.callbacks import CallbackList, ModelCheckpoint

_set_model, _train_on_batch = CallbackList.set_model, keras.Model.train_on_batch
_save_model: Any = getattr(ModelCheckpoint, "_save_model", None)


def install() -> None:
    CallbackList.set_model = _set_model_and_join
    keras.Model.train_on_batch = _train_on_training_weights
    ModelCheckpoint._save_model = _save_eval_weights


def runs_of(model: Any) -> list[Any]:
    """The runs that have other weights to evaluate, also inside Keras's wrapping optimizers."""
    optimizer = getattr(model, "optimizer", None)
    optimizer = getattr(optimizer, "inner_optimizer", optimizer)
    runs = [
        getattr(x, "optfactory_run", None) for x in getattr(optimizer, "optimizers", [optimizer])
    ]
    return [run for run in runs if run and (run.has_eval_weights or run.evaluating)]


class _Exchange(keras.callbacks.Callback):  # type: ignore[misc]
    """Runs ahead of the other callbacks, so that they see the weights that were validated."""

    _fitting = False

    def on_epoch_begin(self, epoch: int, logs: Any = None) -> None:
        self._fitting = True
        for run in runs_of(self.model):
            run.check_training("fit")

    def on_test_begin(self, logs: Any = None) -> None:
        for run in runs_of(self.model) if self._fitting else ():
            if run.state:
                run.start_evaluating("resting")

    def on_epoch_end(self, epoch: int, logs: Any = None) -> None:
        self.on_test_begin()

    def on_train_end(self, logs: Any = None) -> None:
        self.on_test_begin()
        self._fitting = False


@wraps(_set_model)
def _set_model_and_join(callbacks: Any, model: Any) -> None:
    if runs_of(model) and not any(isinstance(x, _Exchange) for x in callbacks.callbacks):
        callbacks.callbacks.insert(0, _Exchange())
    _set_model(callbacks, model)


@wraps(_train_on_batch)
def _train_on_training_weights(model: Any, *arguments: Any, **keywords: Any) -> Any:
    for run in runs_of(model):
        run.check_training("step")
    return _train_on_batch(model, *arguments, **keywords)


def _save_eval_weights(callback: Any, *arguments: Any, **keywords: Any) -> Any:
    """A `save_freq` in batches saves in the middle of an epoch."""
    with ExitStack() as stack:
        for run in runs_of(callback.model):
            if run.state and not run.evaluating:
                stack.enter_context(run.evaluation())
        return _save_model(callback, *arguments, **keywords)
