"""A whole recipe as one pure function, for frameworks that trace or compile the update.

A backend wraps its array functions in `ArrayFunctions`, makes a `TracedUpdate`, allocates the
arrays that its `specs` list, and calls it on every micro-batch. `TracedRun` does the rest.
"""

from optfactory.engines.traced.layout import StateSpec
from optfactory.engines.traced.operands import ArrayFunctions, dtype_name
from optfactory.engines.traced.run import LACKS, TracedRun, adjustable, as_float, check_traceable
from optfactory.engines.traced.update import Step, TracedUpdate

__all__ = [
    "LACKS",
    "ArrayFunctions",
    "StateSpec",
    "Step",
    "TracedRun",
    "TracedUpdate",
    "adjustable",
    "as_float",
    "check_traceable",
    "dtype_name",
]
