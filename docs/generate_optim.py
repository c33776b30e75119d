"""The source of `optfactory.optim`, from the rules' declarations and torch.optim's signatures.

It is a file, so that editors and type checkers can read it. `generate.py` writes it.
"""

import inspect
import re
import textwrap
from inspect import Parameter

import torch

from optfactory.lookup import find_rule
from optfactory.optim import signatures

HEAD = '''\
# Written by docs/generate.py. Change the declarations, then run it.
# ruff: noqa: E501, I001
# mypy: disable-error-code="override"
"""A replacement for `torch.optim`, with a class for every built-in rule."""

from collections.abc import Iterable
from typing import TYPE_CHECKING, Any, TypeAlias

from torch import Tensor
from torch.optim import {kept}

from optfactory.optim import base, lr_scheduler, native, swa_utils

if TYPE_CHECKING:  # Older releases of PyTorch lack these.
    from torch.optim import {later}

__all__ = [
{exports}
]

Params: TypeAlias = Iterable[Tensor] | Iterable[dict[str, Any]] | Iterable[tuple[str, Tensor]]
'''
CLASS = '''
class {name}({bases}):
    """{doc}
    """

    def __init__(
{signature}
    ) -> None:
        self.{start}(
{arguments}
        )
'''
SPARSE_ADAM = """\
Adam on the rows that a sparse gradient lists, as `torch.optim.SparseAdam`.

The other rows and their moments are left alone. `eps` is added before bias correction."""
RAISES = """\
Raises:
    ValueError: An argument is out of range.
    TypeError: `params` is not an iterable of tensors or dicts."""


def argument(parameter):
    annotation = inspect.formatannotation(parameter.annotation).replace("torch.", "")
    return f"{parameter.name}: {annotation} = {parameter.default!r}".replace("'", '"')


def lines(items):
    return "\n".join(f"{' ' * 8}{item}," for item in items)


def source(title, name, names):
    rule, is_sparse = find_rule(name), title == "SparseAdam"
    example = f"Example:\n    >>> opt = optim.{title}([model.weight], lr=0.01)"
    if native := getattr(torch.optim, title, None):
        rule = rule.under("torch_sparse" if is_sparse else "torch")
        parameters = list(inspect.signature(native).parameters.values())[1:]
        parent = native.__base__.__name__
        drop_in = "base.SparseDropIn" if is_sparse else "base.DropIn"
        bases = f"{parent if parent.lower() in names else drop_in}, native.classes.{title}"
        start, first = "_replace", [f"native.classes.{title}", f'"{name}"']
    else:
        parameters = signatures.parameters(rule, {k: x.default for k, x in rule.options.items()})
        bases, start, first = "base.RuleOptimizer", "_start", [f'"{name}"']
    keys = [x.name for x in parameters]
    named = [argument(x) for x in parameters if x.kind is Parameter.KEYWORD_ONLY]
    ordered = [argument(x) for x in parameters if x.kind is not Parameter.KEYWORD_ONLY]
    doc = signatures.docstring(rule, keys, RAISES, example)
    if native and rule.fallback:  # PyTorch's class has no fallback, which the last line describes.
        doc = re.sub(r"\n.*\n\nArgs:", "\n\nArgs:", doc)
        doc = doc.replace(rule.summary, f"As `torch.optim.{title}`, for 2D parameters alone.")
    if is_sparse:
        formula = doc[doc.index("Formula:") : doc.index("Args:")]
        doc = doc.replace(formula, "").replace(rule.summary, SPARSE_ADAM)
    passed = lines([*first, "params", *(f"{key}={key}" for key in keys)])
    return CLASS.format(
        name=title,
        bases=bases,
        doc=textwrap.indent(doc, "    ").lstrip(),
        signature=lines(["self", "params: Params", *ordered, *(["*", *named] if named else [])]),
        start=start,
        arguments=textwrap.indent(passed, "    "),
    )


def module(names):
    own = {signatures.class_name(name): name for name in names} | {"SparseAdam": "adam"}
    rest = sorted(set(torch.optim.__all__) - {*own, "lr_scheduler", "swa_utils"})
    kept = [name for name in rest if inspect.isclass(getattr(torch.optim, name))]
    head = HEAD.format(
        kept=", ".join(kept),
        later=", ".join(f"{name} as {name}" for name in rest if name not in kept),
        exports="\n".join(
            f'    "{x}",' for x in sorted([*own, *kept, "lr_scheduler", "swa_utils"])
        ),
    )
    classes = [source(title, name, names) for title, name in own.items()]
    return "\n".join([head, *classes, "\nnative.add_the_rest(globals())\n"])
