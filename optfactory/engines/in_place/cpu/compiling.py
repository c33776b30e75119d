"""Get a kernel ready before anything is changed: from the cache, or by compiling it.

Uses private interfaces: Numba's own cache runs whatever machine code it finds, fails on a full
disk, and imports the whole compiler for a lookup, which triples a warm start. If the interfaces
have moved, kernels are compiled in every process, or the array engine runs.
"""

import logging
import pickle
import sys
import threading
from contextlib import suppress
from functools import cache
from typing import Any

import llvmlite
import numba
from llvmlite import binding
from numba.core import config
from numba.core.compiler import CompileResult
from numba.core.compiler_lock import global_compiler_lock
from numba.core.registry import cpu_target
from numba.core.runtime.nrt import rtsys
from numba.core.serialize import dumps

from optfactory.engines.in_place import cache as stored
from optfactory.errors import EngineError

PATIENCE_SECONDS = 2.0

_CODE_SETTINGS = "OPT LOOP_VECTORIZE SLP_VECTORIZE USING_SVML BOUNDSCHECK DEBUG_JIT DEBUG_NRT"
"""Numba's settings that change the machine code, beside the processor's name and features."""

_WIDEN_FLOAT16 = """
define float @widen(i16 %bits) {
  %narrow = bitcast i16 %bits to half
  %wide = fpext half %narrow to float
  ret float %wide
}"""


def obstacle(dtype: str) -> str | None:
    """Why Numba, as it is set up here, cannot run a kernel for this dtype, or None."""
    settings: Any = config
    if settings.DISABLE_JIT:
        return "NUMBA_DISABLE_JIT is set"
    for feature in (settings.CPU_FEATURES or "").split(","):
        if feature.startswith("+") and not binding.get_host_cpu_features().get(feature[1:], True):
            return f"NUMBA_CPU_FEATURES names {feature[1:]}, which this processor lacks"
    if dtype == "float16":
        # Without an instruction for it, LLVM calls a routine that Numba does not link.
        with global_compiler_lock:
            machine = cpu_target.target_context.codegen()._tm
            assembly = machine.emit_assembly(binding.parse_assembly(_WIDEN_FLOAT16))
        if "__extendhfsf2" in assembly or "__gnu_h2f_ieee" in assembly:
            return "the processor that Numba compiles for cannot convert float16"
    return None


def compiled(source: str, arguments: tuple[Any, ...]) -> Any:
    """Return Numba's result of compiling the source's `kernel` for arguments of these types."""
    with global_compiler_lock:
        result = _result_or_reason(source, arguments)
    if isinstance(result, str):
        raise EngineError(result)
    return result


def c_address(source: str, arguments: tuple[Any, ...]) -> int:
    """Compile the source's `kernel`, and return the address of its C wrapper."""
    result = compiled(source, arguments)
    with suppress(AttributeError, TypeError):
        if address := result.library.get_pointer_to_function(result.fndesc.llvm_cfunc_wrapper_name):
            return int(address)
    raise EngineError(f"Numba {numba.__version__} gives no C function for a kernel")


@cache
def _result_or_reason(source: str, arguments: tuple[Any, ...]) -> Any:
    """A failure is remembered too, so that no step tries again."""
    try:
        kernel = stored.load_module(source).kernel
        context = kernel.targetctx
        versions = sys.implementation.cache_tag, numba.__version__, llvmlite.__version__
        settings = [getattr(config, name, None) for name in _CODE_SETTINGS.split()]
        key = repr((versions, context.codegen().magic_tuple(), settings, source))
        if payload := stored.read(key):
            with suppress(Exception):  # Another build of Numba wrote it.
                rtsys.initialize(context)
                return CompileResult._rebuild(context, *pickle.loads(payload))
        result = _compile(kernel, arguments)
        with suppress(Exception):  # A kernel that cannot be stored still runs.
            stored.write(key, dumps(result._reduce()))
        return result
    except Exception as error:
        cause = str(error).strip().partition("\n")[0]
        return f"Numba cannot compile a kernel ({type(error).__name__}: {cause})"


def _compile(kernel: Any, arguments: tuple[Any, ...]) -> Any:
    message = "optfactory is compiling an optimizer kernel. Later runs will reuse it."
    notice = threading.Timer(PATIENCE_SECONDS, logging.getLogger("optfactory").warning, [message])
    with suppress(RuntimeError):  # No thread can start.
        notice.start()
    try:
        kernel.compile(arguments)
    finally:
        notice.cancel()
    return kernel.overloads[arguments]
