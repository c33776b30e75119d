"""A complex parameter is updated as a real one with a last axis of two: real and imaginary."""

from dataclasses import dataclass, fields

from optfactory.errors import UnsupportedError
from optfactory.recipe.parameters import ParameterInfo
from optfactory.rules import Rule

REAL_DTYPES = {"complex32": "float16", "complex64": "float32", "complex128": "float64"}
COMPLEX_DTYPES = {real: name for name, real in REAL_DTYPES.items()}


def real_dtype(dtype: str) -> str:
    return REAL_DTYPES.get(dtype, dtype)


@dataclass(frozen=True, kw_only=True)
class TwoReals(ParameterInfo):
    """Describes the real form of the complex parameter `original`."""

    original: ParameterInfo

    @classmethod
    def of(cls, info: ParameterInfo) -> "TwoReals":
        own = {field.name: getattr(info, field.name) for field in fields(info)}
        own |= {key: (*own[key], 2) for key in ("shape", "merged") if own[key] is not None}
        own |= {"axes": info.axes and (*info.axes, len(info.axes)), "former": None}
        return cls(**own, original=info)


def check_complex(optimizer: str, rule: Rule, name: str) -> None:
    """Refuse a matrix rule, which would take the last axis for a side of the matrix."""
    if not rule.fusable:
        raise UnsupportedError(
            f"{optimizer.capitalize()} does not support complex parameters, such as {name!r}: it "
            "works on real matrices. Put those in a group with another optimizer, such as adamw."
        )
