"""A rule's declaration, as the name, signature and docstring of a class."""

import inspect
import textwrap
from collections.abc import Mapping
from inspect import Parameter
from typing import Any

from torch import Tensor

from optfactory.backends.pytorch.groups import implied, native_key, native_values
from optfactory.options import REQUIRED, Choice, Count, Number, Numbers, Option, Switch
from optfactory.rules import Rule

_SPELLINGS = "AdaBelief AdamW ASGD GaLore LARS NAdam RAdam RMSprop SGD SOAP".split()
_WORDS = {word.lower(): word for word in _SPELLINGS}
_TYPES = {Switch: bool, Count: int, Number: float, Choice: str}
HINTS = {
    "foreach": "Accepted for PyTorch's sake. The fastest engine is chosen either way.",
    "fused": "Accepted for PyTorch's sake. The fastest engine is chosen either way.",
    "capturable": "Keep counters on the device, so that a CUDA graph can replay the step.",
    "differentiable": "Only False is supported.",
}


def class_name(name: str) -> str:
    """`schedule_free_adamw` as `ScheduleFreeAdamW`."""
    words = "".join(x if x.isalnum() else " " for x in name).split()
    return "".join(_WORDS.get(word.lower(), word[0].upper() + word[1:]) for word in words)


def parameters(rule: Rule, values: Mapping[str, Any]) -> list[Parameter]:
    """The rule's options in PyTorch's spelling and their own order, with these defaults."""
    defaults, found = implied(rule) | native_values(rule, values), {}
    for name, option in rule.options.items():
        key = native_key(rule, name)
        annotation = _tuple_of([float] * len(rule.betas)) if key == "betas" else _type(option)
        found[key] = Parameter(
            key,
            Parameter.KEYWORD_ONLY if key == "maximize" else Parameter.POSITIONAL_OR_KEYWORD,
            default=None if defaults[key] is REQUIRED else defaults[key],
            annotation=float | Tensor if key == "lr" else annotation,
        )
    return sorted(found.values(), key=lambda x: (x.kind, x.name != "lr"))


def _type(option: Option) -> Any:
    if isinstance(option, Numbers):
        return _tuple_of([_type(item) for item in option.items])
    kind = next((own for cls, own in _TYPES.items() if isinstance(option, cls)), None)
    return Any if kind is None else kind | None if option.default is None else kind


def _tuple_of(items: list[Any]) -> Any:
    return tuple.__class_getitem__(tuple(items))


def docstring(rule: Rule, keys: list[str], *sections: str) -> str:
    """The rule's summary and formula, the meaning of these arguments, and further sections."""
    meanings = {"params": "Parameters, named parameters or group dicts."} | HINTS
    for name, option in rule.options.items():
        key = native_key(rule, name)
        own = f"{name}: {option.doc}" if key == "betas" else option.doc
        meanings[key] = f"{meanings.get(key, '')} {own}".strip()
    arguments = [
        textwrap.fill(
            f"{key}: {meanings[key]}", 96, initial_indent="    ", subsequent_indent="        "
        )
        for key in ("params", *keys)
    ]
    formula = textwrap.indent(inspect.getdoc(rule.update) or "", "    ")
    blocks = [rule.summary, formula and f"Formula:\n{formula}", "\n".join(["Args:", *arguments])]
    return "\n\n".join(filter(None, [*blocks, *sections]))
