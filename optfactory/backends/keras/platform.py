"""The little that differs between the frameworks that Keras runs on.

Uses private interfaces: the call stack, where a model that is not found counts as none. On
TensorFlow, a variable's fields.
"""

import copy
import inspect
from collections.abc import Callable
from contextlib import AbstractContextManager, nullcontext
from dataclasses import dataclass
from typing import Any

import keras

from optfactory.backends.traced import ArrayFunctions
from optfactory.engines.functional.functions import branch
from optfactory.errors import ArgumentError, TargetError

_OPS = ArrayFunctions(
    keras.ops,
    asarray=keras.ops.convert_to_tensor,
    astype=keras.ops.cast,
    permute_dims=keras.ops.transpose,
    as_complex=lambda x: keras.ops.view_as_complex(x),
    cond=keras.ops.cond,
    only_if=lambda condition, compute, usual: keras.ops.cond(condition, compute, lambda: usual),
)
_OPS.flushes_denormals = True


@dataclass(frozen=True)
class Platform:
    """`call_host(function, *arrays)` runs Python code from compiled code, where that can be.

    `forget_compiled(model)` has the step traced again. The model is the one that traced it, if any.
    `as_step(count)` is what a user's schedule is given.
    """

    functions: ArrayFunctions = _OPS
    dense: Callable[[Any], Any] = keras.ops.convert_to_tensor
    is_traced: Callable[[Any], bool] = lambda array: False
    updating: Callable[[], AbstractContextManager[Any]] = nullcontext
    call_host: Callable[..., Any] | None = lambda function, *arrays: function(*arrays)
    forget_compiled: Callable[[Any], None] = lambda model: None
    as_written: Callable[[Any], Any] = lambda function: function
    in_place: bool = False
    ascent: Callable[[Any], Any] = lambda grad: grad
    """The direction in which the loss rises, from a complex variable's gradient."""
    as_step: Callable[[Any], Any] = lambda count: count


def _jax() -> Platform:
    import jax

    from optfactory.backends.jax_functions import FUNCTIONS

    return Platform(
        FUNCTIONS,
        dense=lambda x: keras.ops.convert_to_tensor(x, sparse=False),
        is_traced=lambda array: isinstance(array, jax.core.Tracer),
        call_host=jax.debug.callback,
        forget_compiled=lambda model: jax.clear_caches(),
        ascent=jax.numpy.conj,
    )


def _torch() -> Platform:
    import torch

    def dense(x: Any) -> Any:
        return x.to_dense() if isinstance(x, torch.Tensor) else keras.ops.convert_to_tensor(x)

    functions = ArrayFunctions(
        torch,
        asarray=keras.ops.convert_to_tensor,
        astype=lambda x, dtype: x.to(getattr(torch, dtype)),
        view=lambda x, dtype: x.view(getattr(torch, dtype)),
        permute_dims=torch.permute,
        take=lambda x, indices, axis=0: x.index_select(axis, indices),
        take_along_axis=lambda x, indices, axis: x.take_along_dim(indices, axis),
        argsort=lambda x, axis: x.argsort(dim=axis, stable=True),
        cond=branch,
        is_accelerated=lambda: not keras.ops.zeros((0,)).is_cpu,
    )
    return Platform(functions, dense, updating=torch.no_grad, in_place=True)


def _tensorflow() -> Platform:
    import tensorflow as tf

    def dense(x: Any) -> Any:
        return tf.sparse.to_dense(x) if isinstance(x, tf.SparseTensor) else tf.convert_to_tensor(x)

    def updating() -> AbstractContextManager[Any]:
        if tf.distribute.has_strategy():
            raise TargetError("This optimizer cannot run under a tf.distribute strategy.")
        return nullcontext()

    def forget_compiled(model: Any) -> None:
        if model is None or model.train_function is None or not inspect.ismethod(model.train_step):
            raise ArgumentError(
                "Your own tf.function has compiled this optimizer's step, and would not see the "
                "change. Make it before the first step, or give the recipe a schedule."
            )
        model.make_train_function(force=True)

    class Step(keras.Variable):  # type: ignore[misc]
        """Keras passes a schedule its variable, which unlike a tensor multiplies with floats."""

        def __init__(self, count: Any) -> None:
            self._value, self._dtype, self._shape = tf.cast(count, "int64"), "int64", ()
            self._ndim, self._name, self._path, self._autocast = 0, "step", "step", False

    # The update never branches on a tensor, so AutoGraph has nothing to rewrite, and some to break.
    as_written = tf.autograph.experimental.do_not_convert
    functions = copy.copy(_OPS)
    vars(functions)["is_accelerated"] = lambda: bool(tf.config.get_visible_devices("GPU"))
    return Platform(
        functions,
        dense,
        tf.is_symbolic_tensor,
        updating,
        None,
        forget_compiled,
        as_written,
        as_step=Step,
    )


def calling_model() -> Any:
    """The model whose method led to this call, or None. Keras tells an optimizer of no model."""
    frame = inspect.currentframe()
    while frame and not isinstance(frame.f_locals.get("self"), keras.Model):
        frame = frame.f_back
    return frame and frame.f_locals["self"]


PLATFORM = {"jax": _jax, "torch": _torch, "tensorflow": _tensorflow}.get(
    keras.backend.backend(), Platform
)()
