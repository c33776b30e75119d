"""Makes `fit` validate, save and end with the weights to evaluate.

Uses private interfaces: `ModelCheckpoint._save_model`, and how `SwapEMAWeights` swaps. Keras tells
an optimizer of no epochs, so these and two public methods are wrapped. For a recipe without such
weights, they do what Keras wrote.
"""

from contextlib import ExitStack
from functools import wraps
from typing import Any

import keras
from keras.callbacks import CallbackList, ModelCheckpoint, SwapEMAWeights

from optfactory.backends.keras.models import optimizers_of

_set_model, _train_on_batch = CallbackList.set_model, keras.Model.train_on_batch
_save_model: Any = getattr(ModelCheckpoint, "_save_model", None)
_swap: Any = getattr(SwapEMAWeights, "_swap_variables", None)
_finalize: Any = getattr(SwapEMAWeights, "_finalize_ema_values", None)


def install() -> None:
    CallbackList.set_model = _set_model_and_join
    keras.Model.train_on_batch = _train_on_training_weights
    ModelCheckpoint._save_model = _save_eval_weights
    SwapEMAWeights._swap_variables = _swap_eval_weights
    SwapEMAWeights._finalize_ema_values = _finalize_own_average


def runs_of(model: Any) -> list[Any]:
    """The runs that have other weights to evaluate, also inside Keras's wrapping optimizers."""
    runs = [getattr(x, "optfactory_run", None) for x in optimizers_of(model)]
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
            if run.state and not run.ends_on_average:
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
            if run.state and not (run.evaluating or run.ends_on_average):
                stack.enter_context(run.evaluation())
        return _save_model(callback, *arguments, **keywords)


def _swap_eval_weights(callback: Any) -> None:
    runs = runs_of(callback.model)
    for run in runs:
        if run.ends_on_average and run.state and not run.refuses_steps:
            if callback._ema_weights_in_model:
                run.resume_training()
            else:
                run.start_evaluating("resting")
    if not runs:
        _swap(callback)


def _finalize_own_average(callback: Any) -> None:
    """Keras's swap moves the average out of the optimizer. A run's leaves it there."""
    if not runs_of(callback.model):
        _finalize(callback)
