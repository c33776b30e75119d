"""Import Chainer 7.8.1, its last release, beside current NumPy and setuptools.

Uses private interfaces: `chainer._environment_check`, only after a plain import has failed.
"""

import sys
from importlib import import_module
from types import ModuleType, SimpleNamespace
from typing import Any

import numpy as np

_SCTYPES = {
    "int": [np.int8, np.int16, np.int32, np.int64],
    "float": [np.float16, np.float32, np.float64],
}


def import_chainer() -> Any:
    """Return Chainer. If it cannot be imported unaided, lend it what it misses meanwhile."""
    try:
        return import_module("chainer")
    except (ImportError, AttributeError) as error:
        if isinstance(error, ModuleNotFoundError) and error.name == "chainer":
            advice = "It builds only with setuptools<81: see optfactory's README"
            raise ModuleNotFoundError(f"{error}. {advice}", name="chainer") from None
    for name in [name for name in sys.modules if name.partition(".")[0] == "chainer"]:
        del sys.modules[name]
    # This module only warns of odd installations, through pkg_resources and numpy.distutils.
    check = ModuleType("chainer._environment_check")
    check.__dict__["check"] = lambda: None
    sys.modules[check.__name__] = check
    lent = "sctypes" not in vars(np)
    if lent:
        vars(np)["sctypes"] = _SCTYPES
    try:
        chainer = import_module("chainer")
    finally:
        if lent:
            del vars(np)["sctypes"]
    if lent:
        # Its backward pass reads `sctypes` too, so this one module gets its own view of NumPy.
        strided = sys.modules["chainer.functions.array.as_strided"]
        vars(strided)["np"] = SimpleNamespace(**vars(np), sctypes=_SCTYPES)
    return chainer
