"""Find a link's parameters."""

from collections.abc import Iterator
from typing import Any

import chainer
from chainer import links

from optfactory.errors import TargetError
from optfactory.recipe.parameters import ParameterInfo, layer_kind, merge_tied, norm_trait

_KINDS = {"embedding": links.EmbedID, "linear": (links.Linear, links.Bilinear)}
_RECURRENT = ("LSTM", "GRU", "RNN", "MGU")


def describe(link: Any) -> list[ParameterInfo]:
    """List a link's parameters."""
    return find_parameters(link)[1]


def find_parameters(link: Any) -> tuple[list[Any], list[ParameterInfo]]:
    """Return each parameter once, with its description. `/a/W` is named `a.W`."""
    if not isinstance(link, chainer.Link):
        raise TargetError(
            f"The chainer backend needs a chainer.Link, not a {type(link).__name__}. "
            "Pass the model itself."
        )
    return merge_tied(_walk(link))


def _walk(link: Any) -> Iterator[tuple[Any, ParameterInfo]]:
    kinds: dict[str, str] = {}
    owners = dict(link.namedlinks())
    for path, owner in owners.items():
        # A recurrent link holds its weights in child links.
        inside_recurrent = kinds.get(path.rpartition("/")[0] or "/") == "recurrent"
        kinds[path] = "recurrent" if inside_recurrent else _kind(owner)
    for path, param in link.namedparams():
        shape = None if param.array is None else tuple(param.shape)
        parent = path.rpartition("/")[0] or "/"
        kind = kinds.get(parent, "other")
        traits = (norm_trait(type(owners[parent]).__name__),) if kind == "norm" else ()
        yield param, ParameterInfo(path[1:].replace("/", "."), shape, kind, traits=traits)


def _kind(link: Any) -> str:
    own = [cls.__name__ for cls in type(link).__mro__ if cls.__module__.startswith("chainer.links")]
    if any("onvolution" in name for name in own):
        return "conv"
    if any(word in name for name in own for word in _RECURRENT):
        return "recurrent"
    return layer_kind(link, _KINDS)
