"""The operations that kernels with compact state need, as LLVM intrinsics."""

from collections.abc import Callable
from typing import Any

from llvmlite import ir
from numba import types
from numba.extending import intrinsic

from optfactory.core.slots import BLOCK
from optfactory.engines.codes.codes import BFLOAT16, BINADE, MAGNITUDE

_I8, _I16, _I32, _F32 = ir.IntType(8), ir.IntType(16), ir.IntType(32), ir.FloatType()
_STORED = {"int8": _I8, "bfloat16": _I16}


def _on_float32(function: Callable[[Any, Any], Any]) -> Any:
    """An intrinsic that applies `function(builder, x)` in float32, and keeps the type of `x`."""

    def typed(typing: Any, x: Any) -> Any:
        def emit(context: Any, builder: Any, signature: Any, args: Any) -> Any:
            result = function(builder, context.cast(builder, args[0], x, types.float32))
            return context.cast(builder, result, types.float32, x)

        return x(x), emit

    return intrinsic(typed)


def _level(builder: Any, x: Any) -> Any:
    return builder.sitofp(builder.and_(builder.bitcast(x, _I32), _I32(MAGNITUDE)), _F32)


def _code(typing: Any, x: Any, zero: Any) -> Any:
    def emit(context: Any, builder: Any, signature: Any, args: Any) -> Any:
        # Through int8, so that LLVM cancels this conversion to float against the store's.
        total = builder.add(*(builder.fptosi(arg, _I32) for arg in args))
        return builder.sitofp(builder.trunc(total, _I8), args[0].type)

    return x(x, x), emit


def _masked(mask: int) -> Any:
    return _on_float32(lambda b, x: b.bitcast(b.and_(b.bitcast(x, _I32), _I32(mask)), _F32))


def _binary(name: str, *promises: str) -> Any:
    def typed(typing: Any, a: Any, b: Any) -> Any:
        def emit(context: Any, builder: Any, signature: Any, args: Any) -> Any:
            kind = args[0].type
            function = builder.module.declare_intrinsic(
                name, [kind], ir.FunctionType(kind, [kind, kind])
            )
            return builder.call(function, args, fastmath=promises)

        return a(a, a), emit

    return intrinsic(typed)


level = _on_float32(_level)
magnitude = _on_float32(lambda b, x: b.bitcast(b.fptosi(x, _I32), _F32))
binade, truncated = _masked(BINADE), _masked(BFLOAT16)
copysign, code = _binary("llvm.copysign"), intrinsic(_code)
# LLVM puts a running maximum in vectors only if it is promised that there is no NaN.
larger, smaller = _binary("llvm.maxnum", "nnan", "nsz"), _binary("llvm.minnum", "nnan", "nsz")


def code_accessors(name: str) -> tuple[Any, Any]:
    """`load(address, i)` and `store(address, i, x)`, for float32 values that the code can hold."""
    stored = _STORED[name]

    def element(builder: Any, address: Any, index: Any) -> Any:
        return builder.gep(builder.inttoptr(address, stored.as_pointer()), [index], True)

    def load(typing: Any, address: Any, index: Any) -> Any:
        def emit(context: Any, builder: Any, signature: Any, args: Any) -> Any:
            raw = builder.load(element(builder, *args))
            if name == "int8":
                return builder.sitofp(raw, _F32)
            return builder.bitcast(builder.shl(builder.zext(raw, _I32), _I32(16)), _F32)

        return types.float32(types.int64, types.int64), emit

    def store(typing: Any, address: Any, index: Any, value: Any) -> Any:
        def emit(context: Any, builder: Any, signature: Any, args: Any) -> None:
            if name == "int8":
                raw = builder.fptosi(args[2], _I32)
            else:
                raw = builder.lshr(builder.bitcast(args[2], _I32), _I32(16))
            builder.store(builder.trunc(raw, stored), element(builder, *args[:2]))

        return types.void(types.int64, types.int64, types.float32), emit

    return intrinsic(load), intrinsic(store)


def _lane(typing: Any, index: Any) -> Any:
    def emit(context: Any, builder: Any, signature: Any, args: Any) -> Any:
        return builder.sitofp(builder.and_(builder.trunc(args[0], _I32), _I32(BLOCK - 1)), _F32)

    return types.float32(types.int64), emit


def _scratch(typing: Any, like: Any, count: Any) -> Any:
    def emit(context: Any, builder: Any, signature: Any, args: Any) -> Any:
        with builder.goto_entry_block():
            room = builder.alloca(args[0].type, count.literal_value)
        room.align = 64
        return room

    return types.CPointer(like)(like, count), emit


def _use_widest_vectors(typing: Any) -> Any:
    def emit(context: Any, builder: Any, signature: Any, args: Any) -> None:
        # llvmlite's own `add` knows only the attributes that have no value.
        set.add(builder.function.attributes, '"prefer-vector-width"="512"')

    return types.void(), emit


lane = intrinsic(_lane)
"""The position of an index in its block."""

scratch = intrinsic(prefer_literal=True)(_scratch)
"""A pointer to room on the stack for a constant number of values like this one."""

use_widest_vectors = intrinsic(_use_widest_vectors)
"""Let this kernel use AVX-512 where there is some. The codes are limited by arithmetic."""
