"""Find the optimizers and schedulers among the classes that a config names."""

import re
from collections.abc import Mapping
from typing import Any, NamedTuple

from optfactory.errors import ArgumentError, at
from optfactory.recipe.dialects.class_table import OPTIMIZERS, SCHEDULERS
from optfactory.recipe.dialects.config import Keys, mappings

_SUFFIX = r"s?(_conf(ig)?|_cfg|_init|_fn|_partial)?(?![a-z])"
_SCHEDULER = re.compile(rf"(?<![a-z])(lr_?)?sched(uler?)?{_SUFFIX}", re.IGNORECASE)
_OPTIMIZER = re.compile(rf"(?<![a-z])opt(im(i[zs]er)?)?{_SUFFIX}", re.IGNORECASE)
_RATE_KEY = re.compile(r"lr_?(sched|policy|decay|warm)|learning_rate|^warm_?up(_sched|$)", re.I)
_RATE_PATH = re.compile(
    r"(?i:lr_?schedul)|schedule_with|[a-z]LR$|CosineAnnealing|Warm[uU]p\w*(Sched|Cosine|Linear)"
)
_DOTTED = re.compile(r"(\w+\.)*(trainer|optimizer|(lr_)?scheduler)(\.[\w+]+)*")


class Node(NamedTuple):
    """A mapping that names a class: the keys that lead to it, and the path."""

    keys: Keys
    path: str

    @property
    def role(self) -> str | None:
        """`optimizer`, `scheduler`, or `unclear` for what may schedule something else."""
        *_, outer, key = ["", "", *(key for key in self.keys if not key.isdigit())]
        # A diffusion model has a `scheduler` too, which sets no rate.
        if self.path.startswith("diffusers.") and "optimization" not in self.path:
            return None
        if self.path.endswith("Monitor"):
            return None
        if self.path.lower() in SCHEDULERS or _RATE_PATH.search(self.path):
            return "scheduler"
        if _SCHEDULER.fullmatch(key) or _RATE_KEY.search(key):
            return "scheduler"
        if _OPTIMIZER.search(key) or self.path.lower() in OPTIMIZERS or ".optim." in self.path:
            return "optimizer"
        if _SCHEDULER.fullmatch(outer):
            return "scheduler"
        if re.fullmatch("optimi[sz]ers?", outer) and not re.search("loss|criterion", key):
            return "optimizer"
        names = f"{key} {self.path}".lower()
        return "unclear" if re.search("sched|warm_?up", names) and "noise" not in names else None

    @property
    def owner(self) -> tuple[str, ...]:
        """What is left of the keys without the role: `gen` for `gen_optimizer`."""
        left = (_OPTIMIZER.sub("", _SCHEDULER.sub("", key)).strip("_") for key in self.keys)
        return tuple(filter(None, left))


def nodes(data: Mapping[Any, Any], marker: str) -> list[Node]:
    """The classes that have a role. The phases of a `SequentialLR` are a part of it."""
    found: list[Node] = []
    for keys, mapping in mappings(data):
        last = found[-1] if found else None
        if last and last.path.endswith("SequentialLR") and keys[: len(last.keys)] == last.keys:
            continue
        if marker in mapping and (node := Node(keys, str(mapping[marker]))).role:
            found.append(node)
    return found


def undotted(data: Any) -> Any:
    """The data with keys such as `trainer.precision` written out as sections."""
    if not isinstance(data, Mapping):
        return data
    nested: dict[Any, Any] = {}
    for key, value in data.items():
        first, *deeper = key.split(".") if _DOTTED.fullmatch(str(key)) else [key]
        value = undotted(value)
        for part in reversed(deeper):
            value = {part: value}
        with at(str(key)):
            nested[first] = _merged(nested.get(first), value)
    return nested


def _merged(old: Any, new: Any) -> Any:
    if isinstance(old, Mapping) and isinstance(new, Mapping):
        return {**old, **{key: _merged(old.get(key), value) for key, value in new.items()}}
    if isinstance(old, str | Mapping) and isinstance(new, str | Mapping):
        if isinstance(old, str) != isinstance(new, str):
            raise ArgumentError("A section is given both by name and by its keys. Write it once.")
    return new
