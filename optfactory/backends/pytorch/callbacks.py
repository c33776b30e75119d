"""Have Lightning and the Hugging Face `Trainer` evaluate, save and end with the right weights.

An optimizer that has other weights to evaluate adds a callback to the trainer that is using it.
A trainer that is not found among the callers counts as a plain loop.
"""

from collections.abc import Callable
from contextlib import ExitStack
from functools import cache, partial
from importlib import import_module
from typing import Any

from optfactory.backends.declaration import Run
from optfactory.backends.pytorch.trainers import caller, is_finding_rate, lightning_trainers


def join_trainer(run: Run) -> None:
    if not run.has_eval_weights:
        return
    if trainer := caller("transformers.trainer", "train"):
        kind = _callback(_HuggingFace, import_module("transformers").TrainerCallback)
        if not any(isinstance(x, kind) for x in trainer.callback_handler.callbacks):
            trainer.add_callback(kind())
    for package, trainer in lightning_trainers():
        if not is_finding_rate():  # The finder reads its results from the first callback.
            kind = _callback(_Lightning, import_module(package).Callback)
            if not any(isinstance(x, kind) for x in trainer.callbacks):
                trainer.callbacks.insert(0, kind())
                trainer.save_checkpoint = partial(_save, trainer, trainer.save_checkpoint)


class _Callback:
    def __reduce__(self) -> tuple[Any, ...]:
        return _new_callback, type(self).__bases__


@cache
def _callback(own: type, base: type) -> type:
    """Each trainer wants its own base class, which is imported only when that trainer runs."""
    return type("EvalWeights", (own, base), {})


def _new_callback(own: type, base: type) -> Any:
    return _callback(own, base)()


def _runs(*optimizers: Any) -> list[Run]:
    """Looks through accelerate's wrappers, of which each `train` may add one."""
    runs = []
    for optimizer in optimizers:
        while optimizer is not None and not hasattr(optimizer, "optfactory_run"):
            optimizer = getattr(optimizer, "optimizer", None)
        if optimizer is not None and optimizer.optfactory_run.has_eval_weights:
            runs.append(optimizer.optfactory_run)
    return runs


class _HuggingFace(_Callback):
    """The `Trainer` calls `eval()` only to evaluate, and not to save or to end."""

    def on_step_begin(self, *_: Any, optimizer: Any, **__: Any) -> None:
        for run in _runs(optimizer):
            run.resume_training(keep_changes=True)

    def on_step_end(self, args: Any, state: Any, control: Any, **others: Any) -> None:
        if control.should_save:
            self.on_epoch_end(**others)

    def on_epoch_end(self, *_: Any, optimizer: Any, **__: Any) -> None:
        for run in _runs(optimizer):
            run.start_evaluating("eval")

    def on_train_begin(self, args: Any, state: Any, control: Any, **others: Any) -> None:
        if state.global_step >= state.max_steps:  # It resumes a run that is over.
            self.on_epoch_end(**others)


class _Lightning(_Callback):
    def on_train_epoch_start(self, trainer: Any, *_: Any) -> None:
        for run in _runs(*trainer.optimizers):
            run.resume_training()

    on_train_batch_start = on_train_epoch_start

    def on_validation_start(self, trainer: Any, *_: Any) -> None:
        if trainer.state.fn == "fit":
            self.on_train_end(trainer)

    def on_train_end(self, trainer: Any, *_: Any) -> None:
        for run in _runs(*trainer.optimizers):
            run.start_evaluating("resting")

    on_fit_end = on_train_end  # Resuming a run that is over calls no hook of training's.


def _save(trainer: Any, save: Callable[..., None], *arguments: Any, **keywords: Any) -> None:
    """No hook precedes a checkpoint."""
    with ExitStack() as stack:
        for run in _runs(*trainer.optimizers):
            if run.evaluating != "resting":
                stack.enter_context(run.evaluation())
        save(*arguments, **keywords)
