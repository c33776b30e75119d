"""The few operations that generated kernels need and Numba lacks, as LLVM intrinsics."""

import platform
from typing import Any

from llvmlite import ir
from numba import types
from numba.core import cgutils
from numba.extending import intrinsic

IS_X86 = platform.machine().lower() in ("x86_64", "amd64")

_I16, _I32, _I64 = ir.IntType(16), ir.IntType(32), ir.IntType(64)
_STORED = {
    "float64": ir.DoubleType(),
    "float32": ir.FloatType(),
    "float16": ir.HalfType(),
    "bfloat16": _I16,
    "int8": ir.IntType(8),
    "int16": _I16,
    "int64": _I64,
}
_WORKING = {"float64": types.float64, "int64": types.int64}


def _element(builder: Any, dtype: str, address: Any, index: Any) -> Any:
    return builder.gep(builder.inttoptr(address, _STORED[dtype].as_pointer()), [index], True)


def _widen(builder: Any, dtype: str, stored: Any) -> Any:
    if dtype in ("int8", "int16"):
        return builder.sitofp(stored, ir.FloatType())
    if dtype == "bfloat16":
        return builder.bitcast(builder.shl(builder.zext(stored, _I32), _I32(16)), ir.FloatType())
    return builder.fpext(stored, ir.FloatType()) if dtype == "float16" else stored


def _narrow(builder: Any, dtype: str, value: Any) -> Any:
    if dtype in ("int8", "int16"):
        return builder.fptosi(value, _STORED[dtype])
    if dtype == "bfloat16":  # To nearest, ties to even. Rounding a NaN could carry into the sign.
        bits = builder.bitcast(value, _I32)
        odd = builder.and_(builder.lshr(bits, _I32(16)), _I32(1))
        rounded = builder.lshr(builder.add(builder.add(bits, _I32(0x7FFF)), odd), _I32(16))
        is_nan = builder.fcmp_unordered("uno", value, value)
        return builder.trunc(builder.select(is_nan, _I32(0x7FC0), rounded), _I16)
    return builder.fptrunc(value, ir.HalfType()) if dtype == "float16" else value


def accessors(dtype: str) -> tuple[Any, Any]:
    """`load(address, i)` and `store(address, i, x)` for values stored as `dtype`."""
    working = _WORKING.get(dtype, types.float32)

    def load(typing: Any, address: Any, index: Any) -> Any:
        def emit(context: Any, builder: Any, signature: Any, args: Any) -> Any:
            return _widen(builder, dtype, builder.load(_element(builder, dtype, *args)))

        return working(types.int64, types.int64), emit

    def store(typing: Any, address: Any, index: Any, value: Any) -> Any:
        def emit(context: Any, builder: Any, signature: Any, args: Any) -> None:
            builder.store(_narrow(builder, dtype, args[2]), _element(builder, dtype, *args[:2]))

        return types.void(types.int64, types.int64, working), emit

    return intrinsic(load), intrinsic(store)


def _view(source: Any, target: Any) -> Any:
    def view(typing: Any, value: Any) -> Any:
        def emit(context: Any, builder: Any, signature: Any, args: Any) -> Any:
            return builder.bitcast(args[0], context.get_value_type(target))

        return target(source), emit

    return intrinsic(view)


def _select(typing: Any, condition: Any, a: Any, b: Any) -> Any:
    def emit(context: Any, builder: Any, signature: Any, args: Any) -> Any:
        return builder.select(*args)

    return a(types.boolean, a, a), emit


def _take_ticket(typing: Any, address: Any, index: Any) -> Any:
    def emit(context: Any, builder: Any, signature: Any, args: Any) -> Any:
        return builder.atomic_rmw("add", _element(builder, "int64", *args), _I64(1), "seq_cst")

    return types.int64(types.int64, types.int64), emit


def pointer_to(dtype: str) -> Any:
    """`pointer(address)`, which is indexed as in C. Arrays would take longer to compile."""

    def pointer(typing: Any, address: Any) -> Any:
        def emit(context: Any, builder: Any, signature: Any, args: Any) -> Any:
            return builder.inttoptr(args[0], _STORED[dtype].as_pointer())

        return types.CPointer(_WORKING[dtype])(types.int64), emit

    return intrinsic(pointer)


def _ask(typing: Any, function: Any, subject: Any) -> Any:
    def emit(context: Any, builder: Any, signature: Any, args: Any) -> Any:
        answer = cgutils.alloca_once_value(builder, _I64(0))
        kind = ir.FunctionType(_I32, [_I64, answer.type])
        builder.call(builder.inttoptr(args[0], kind.as_pointer()), [args[1], answer])
        return builder.load(answer)

    return types.int64(types.int64, types.int64), emit


def _prefetch(typing: Any, address: Any, lines: Any) -> Any:
    def emit(context: Any, builder: Any, signature: Any, args: Any) -> None:
        byte = ir.IntType(8).as_pointer()
        kind = ir.FunctionType(ir.VoidType(), [byte, _I32, _I32, _I32])
        function = builder.module.declare_intrinsic("llvm.prefetch", [byte], kind)
        with cgutils.for_range(builder, args[1]) as line:
            at = builder.inttoptr(builder.add(args[0], builder.mul(line.index, _I64(64))), byte)
            builder.call(function, [at, _I32(0), _I32(3), _I32(1)])  # Data, to read and keep.

    return types.void(types.int64, types.int64), emit


def _control_register(builder: Any, name: str, slot: Any) -> None:
    pointer = builder.bitcast(slot, ir.IntType(8).as_pointer())
    kind = ir.FunctionType(ir.VoidType(), [pointer.type])
    builder.call(cgutils.get_or_insert_function(builder.module, kind, name), [pointer])


def _swap_float_mode(typing: Any, keep: Any, add: Any) -> Any:
    def emit(context: Any, builder: Any, signature: Any, args: Any) -> Any:
        if not IS_X86:
            return _I32(0)
        slot = cgutils.alloca_once(builder, _I32)
        _control_register(builder, "llvm.x86.sse.stmxcsr", slot)
        old = builder.load(slot)
        builder.store(builder.or_(builder.and_(old, args[0]), args[1]), slot)
        _control_register(builder, "llvm.x86.sse.ldmxcsr", slot)
        return old

    return types.int32(types.int32, types.int32), emit


bits_of, from_bits = _view(types.float32, types.int32), _view(types.int32, types.float32)
"""A float32's bit pattern, and the reverse."""

select = intrinsic(_select)
"""`a if condition else b`, with no branch for the compiler to undo."""

take_ticket = intrinsic(_take_ticket)
"""Add 1 to the int64 at `(address, index)` atomically, and return the value before."""

ask = intrinsic(_ask)
"""Call the C function `int function(subject, &answer)`, and return its answer."""

list_item = types.ExternalFunction("PyList_GetItem", types.int64(types.int64, types.int64))
"""The address of an item of the Python list at this address. The caller must hold the GIL."""

list_size = types.ExternalFunction("PyList_Size", types.int64(types.int64))

dict_item = types.ExternalFunction("PyDict_GetItemWithError", types.int64(types.int64, types.int64))
"""The address of a Python dict's value for a key, or 0. The caller must hold the GIL."""

prefetch = intrinsic(_prefetch)
"""Start to fetch some 64-byte lines from an address on. Any that cannot be read are ignored."""

swap_float_mode = intrinsic(_swap_float_mode)
"""Set this thread's x86 float mode to `(mode & keep) | add`, and return the mode before."""

FLUSH_DENORMALS = 0x8040
"""The mode bits that treat denormals as zero. On x86 each would cost a hundred cycles."""
