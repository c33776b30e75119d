"""Read and steer a built optimizer, in the same way on every backend.

Where a function takes `state`, JAX passes the optimizer's state, and gets any new one back.
"""

from contextlib import AbstractContextManager
from typing import Any, overload

from optfactory import registry
from optfactory.backends.declaration import Run
from optfactory.errors import ArgumentError, shown
from optfactory.observing import Observer


def run_of(opt: Any) -> Run:
    """Return the optimizer's `Run`, looking through trainers' wrappers."""
    inner = opt
    for _ in range(10):
        if isinstance(run := getattr(inner, "optfactory_run", None), Run):
            return run
        inner = getattr(inner, "optimizer", None) or getattr(inner, "inner_optimizer", None)
    raise ArgumentError(
        "This needs a portable optimizer, from of.build or a class of optfactory.optim, and got "
        f"{type(opt).__module__}.{type(opt).__qualname__}."
    )


def current_lr(opt: Any, *, state: Any = None) -> float:
    """Return the base learning rate of the next update.

    Args:
        opt: An optimizer that `build` returned, or a trainer's wrapper around one.
        state: On JAX, the optimizer's state.

    Raises:
        ArgumentError: `opt` is not a portable optimizer.

    Example:
        >>> of.current_lr(of.build("adamw", model, lr=0.01))
        0.01
    """
    return run_of(opt).current_lr(state)


def grad_norm(opt: Any, *, state: Any = None) -> float | None:
    """Return the last gradient norm, before clipping, or None if nothing has measured one.

    Clipping by norm, a `nonfinite` check and the observer `grad_norm` each measure it.

    Args:
        opt: An optimizer that `build` returned, or a trainer's wrapper around one.
        state: On JAX, the optimizer's state.

    Raises:
        ArgumentError: `opt` is not a portable optimizer.

    Example:
        >>> opt = of.build({"optimizer": "adamw", "clip": 1.0}, model)
        >>> opt.step()
        >>> of.grad_norm(opt)
        2.0
    """
    return run_of(opt).grad_norm(state)


def report_metric(opt: Any, metric: Any, *, state: Any = None) -> Any:
    """Give a validation metric to the recipe's `plateau` schedule.

    Args:
        opt: An optimizer that `build` returned, or a trainer's wrapper around one.
        metric: One number.
        state: On JAX, the optimizer's state.

    Returns:
        On JAX, the new state.

    Raises:
        ArgumentError: `opt` is not a portable optimizer, or no schedule follows a metric.

    Example:
        >>> schedule = {"name": "plateau", "patience": 0, "factor": 0.5}
        >>> opt = of.build({"optimizer": "sgd", "schedule": schedule}, model, lr=0.1)
        >>> for loss in (1.0, 1.2):
        ...     of.report_metric(opt, loss)
        >>> of.current_lr(opt)
        0.05
    """
    return run_of(opt).report_metric(metric, state)


def flush(opt: Any, *, state: Any = None, params: Any = None) -> Any:
    """Apply the mean of an unfinished accumulation window. With none open, do nothing.

    Args:
        opt: An optimizer that `build` returned, or a trainer's wrapper around one.
        state: On JAX, the optimizer's state.
        params: On JAX, the parameters.

    Returns:
        On JAX, the updates and the new state.

    Raises:
        ArgumentError: `opt` is not a portable optimizer.
        NonFiniteError: The mean holds NaN or infinity, and the recipe says to raise.

    Example:
        >>> opt = of.build({"optimizer": "adamw", "accumulate": 4}, model)
        >>> updates = of.add_observer(opt, "count")
        >>> opt.step()
        >>> of.flush(opt)
        >>> updates.count
        1
    """
    return run_of(opt).flush(state, params)


def step_in_backward(opt: Any) -> Any:
    """Update each parameter during `backward()`, and free its gradient at once, to save memory.

    The loop still calls `opt.step()` after each backward pass, which closes the update.

    Args:
        opt: A PyTorch optimizer that optfactory built, or a trainer's wrapper around one.

    Returns:
        A handle, whose `remove()` goes back to ordinary steps.

    Raises:
        ArgumentError: The run needs all gradients before it may change a weight, or is under DDP.

    Example:
        >>> opt = of.build("adamw", model)
        >>> handle = of.step_in_backward(opt)
        >>> model.weight.sum().backward()
        >>> model.weight.grad is None
        True
        >>> opt.step()
        >>> handle.remove()
    """
    return run_of(opt).step_in_backward(opt)


@overload
def eval_weights(opt: Any) -> AbstractContextManager[None]: ...
@overload
def eval_weights(opt: Any, *, state: Any = None, params: Any) -> Any: ...
def eval_weights(opt: Any, *, state: Any = None, params: Any = None) -> Any:
    """Give the weights to evaluate and ship, such as the `ema` wrapper's average.

    Inside `with eval_weights(opt):` the model holds them, and afterwards its training weights, bit
    for bit. A parameter whose rule has no such weights keeps its own.

    Args:
        opt: An optimizer that `build` returned.
        state: On JAX, the optimizer's state.
        params: On JAX, and optionally on MLX, the parameters. They are left unchanged.

    Returns:
        With `params`, a tree like it. Otherwise a context manager, inside which a step or a load
        raises `StateError`. A checkpoint taken inside holds the training weights too.

    Raises:
        ArgumentError: `opt` is not a portable optimizer, or this backend takes no `params`.

    Example:
        >>> opt = of.build({"optimizer": "adamw", "wrap": "ema"}, model)
        >>> opt.step()
        >>> with of.eval_weights(opt):
        ...     prediction = model(torch.ones(3))
    """
    run = run_of(opt)
    return run.evaluation() if state is None and params is None else run.eval_weights(state, params)


def get_slot(opt: Any, param: Any, slot: str, *, state: Any = None) -> Any:
    """Return a copy of one slot of one parameter's state, such as Adam's `exp_avg`.

    Args:
        opt: An optimizer that `build` returned.
        param: The parameter's name or, where the framework changes it in place, the parameter.
            None will do for a slot that all parameters share, such as Prodigy's `d`.
        slot: The slot's name.
        state: On JAX, the optimizer's state.

    Returns:
        The framework's array, in the parameter's layout, and decoded if the state is compact. A
        slot of one number is a float, or on JAX a scalar array.

    Raises:
        ArgumentError: The parameter or slot is unknown.

    Example:
        >>> of.get_slot(of.build("adam", model), "bias", "exp_avg")
        tensor([0.])
    """
    return run_of(opt).slots(state).get(param, slot)


def set_slot(opt: Any, param: Any, slot: str, value: Any, *, state: Any = None) -> Any:
    """Overwrite the slot that `get_slot` reads.

    Args:
        opt, param, slot, state: As in `get_slot`.
        value: An array of the slot's shape, or one number.

    Returns:
        On JAX, the new state.

    Raises:
        ArgumentError: The parameter or slot is unknown, or the value does not fit.

    Example:
        >>> opt = of.build("adam", model)
        >>> of.set_slot(opt, model.bias, "exp_avg", 0.5)
        >>> of.get_slot(opt, model.bias, "exp_avg")
        tensor([0.5000])
    """
    return run_of(opt).slots(state).set(param, slot, value)


def engine_report(opt: Any) -> dict[str, tuple[str, str]]:
    """Map each parameter's name to the engine that runs it, and the reason.

    Args:
        opt: An optimizer that `build` returned, or a trainer's wrapper around one.

    Raises:
        ArgumentError: `opt` is not a portable optimizer.

    Example:
        >>> engine, reason = of.engine_report(of.build("adamw", model, engine="array"))["weight"]
        >>> engine
        'array'
    """
    return run_of(opt).engine_report()


def add_observer(opt: Any, observer: str | Observer) -> Any:
    """Attach an observer, given by name or as an object, and return it.

    Args:
        opt: An optimizer that `build` returned, or a trainer's wrapper around one.
        observer: An `Observer`, or the name of one: `count`, `grad_norm`, `lr` or `time`.

    Raises:
        ArgumentError: The observer is unknown or already attached, or `opt` is not portable.

    Example:
        >>> opt = of.build("sgd", model, lr=0.1)
        >>> rates = of.add_observer(opt, "lr")
        >>> opt.step()
        >>> rates.values
        [0.1]
    """
    run = run_of(opt)
    made = registry.find("observers", observer, type)() if isinstance(observer, str) else observer
    if not isinstance(made, Observer):
        raise ArgumentError(f"Expected an observer's name or an Observer, got {shown(made)}.")
    run.add_observer(made)
    return made


def remove_observer(opt: Any, observer: Observer) -> None:
    """Detach an observer that `add_observer` returned.

    Args:
        opt: An optimizer that `build` returned, or a trainer's wrapper around one.
        observer: The observer to detach.

    Raises:
        ArgumentError: The observer is not attached.

    Example:
        >>> opt = of.build("sgd", model)
        >>> of.remove_observer(opt, of.add_observer(opt, "time"))
    """
    attached = run_of(opt).observers
    others = [x for x in attached if x is not observer]  # Two observers may compare equal.
    if len(others) == len(attached):
        raise ArgumentError(f"{shown(observer)} is not attached to this optimizer.")
    attached[:] = others


def observers(opt: Any) -> list[Observer]:
    """Return the attached observers.

    Args:
        opt: An optimizer that `build` returned, or a trainer's wrapper around one.

    Raises:
        ArgumentError: `opt` is not a portable optimizer.

    Example:
        >>> of.observers(of.build("sgd", model))
        []
    """
    return list(run_of(opt).observers)
