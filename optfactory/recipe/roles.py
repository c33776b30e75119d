"""Tell embeddings, output heads and gains from hidden matrices, by their names and shapes."""

import math
import re
from collections import Counter
from collections.abc import Sequence

from optfactory.recipe.names import (
    EMBEDDING_WORDS,
    TOKEN_WORDS,
    WEIGHTS,
    leaf,
    names_a_norm,
    names_layers,
    owner,
    words,
)
from optfactory.recipe.parameters import NORM_KINDS, ParameterInfo, norm_trait, revised

_HEAD = re.compile(
    r"(\w+_)?(heads?|classifier|logits|unembed(ding)?)|score|predictions|seq_relationship"
    r"|embed_out|qa_outputs|vocab_projector|logits_dense|output_(layer|projection)"
)
# Inside a model, these are also the names of hidden layers.
_TOP_LEVEL_HEADS = ("output", "out", "proj_out", "fc_out", "output_proj", "readout")
# As in `sa_head.query`, `pre_classifier` and `predictions.transform`.
_HIDDEN_WORDS = frozenset("attention attn query key pre transform".split())
_TABLES = (TOKEN_WORDS - {"cls"}) | {"shared", "relative_attention_bias"}
_BIASES = ("bias", "b")
# What adapters put between a layer's name and its weight's.
_ADAPTER = re.compile(r"\.(base_layer|original_module|(modules_to_save|lora_[AB])\.[^.]+)(?=\.)")


def with_roles(infos: Sequence[ParameterInfo]) -> list[ParameterInfo]:
    """Give a `role` to each parameter of two or more axes that is no hidden matrix."""
    biased = {owner(info.name) for info in infos if leaf(info.name) in _BIASES}
    matrices = {i: x for i, x in enumerate(infos) if x.named and len(x.layer_shape or ()) > 1}
    roles = {i: _own_role(x, owner(x.name) in biased) for i, x in matrices.items()}
    if (table := _unmarked_embedding(matrices, biased)) is not None:
        roles[table] = roles[table] or "embedding"
    for position in _heads(matrices, roles):
        roles[position] = roles[position] or "head"
    # The kind of an embedding layer says it all.
    return [
        revised(info, role=roles[position])
        if roles.get(position) and info.kind != "embedding" and not info.role
        else info
        for position, info in enumerate(infos)
    ]


def _own_role(info: ParameterInfo, has_bias: bool) -> str | None:
    *path, last = _ADAPTER.sub("", info.name).split(".")
    shape, is_weight = info.layer_shape or (), last in WEIGHTS
    if info.kind == "embedding":
        return "embedding"
    if info.kind == "norm" or last in ("weight_g", "original0", "A_log"):
        return "gain"
    if info.kind in (None, "other"):
        # `embed.0.weight` goes by `embed`.
        layer = next((part for part in reversed(path) if not part.isdigit()), "")
        if is_weight:
            is_table = words(layer) & EMBEDDING_WORDS and not words(layer) & {"proj", "projection"}
            is_table = is_table or layer in _TABLES
            if is_table and len(shape) == 2 and not has_bias and not _HEAD.fullmatch(layer):
                return "embedding"
        elif words(last) & (EMBEDDING_WORDS | TOKEN_WORDS) or layer.startswith("lora_embedding"):
            return "embedding"
        if names_a_norm(path[-1] if is_weight and path else last):
            return "gain"
    is_padded_vector = len(shape) > 2 and max(shape) == math.prod(shape) and not is_weight
    return "gain" if "bias" in words(last) or is_padded_vector else None


def _unmarked_embedding(matrices: dict[int, ParameterInfo], biased: set[str]) -> int | None:
    """Without layers to go by: a model's first weight, if others read its columns and not its rows.

    It has no bias. Unless other layers have one, or are blocks, it could be one of their like.
    """
    if not matrices:
        return None
    (position, first), *others = matrices.items()
    shape, inputs = first.layer_shape or (), {(x.layer_shape or ())[1] for _, x in others}
    if first.kind or not first.ordered or leaf(first.name) != "weight" or len(shape) != 2:
        return None
    if owner(first.name) in biased or _is_in_block(first.name) or words(first.name) & _HIDDEN_WORDS:
        return None
    stands_out = any(owner(x.name) in biased or _is_in_block(x.name) for _, x in others)
    is_read = shape[1] in inputs and shape[0] not in inputs and shape[0] > shape[1]
    return position if stands_out and is_read else None


def _heads(matrices: dict[int, ParameterInfo], roles: dict[int, str | None]) -> list[int]:
    """The positions of the matrices that give the model's outputs."""
    has_blocks = any(_is_in_block(info.name) for info in matrices.values())
    # In an attention layer that is optimized alone, `out` is a hidden matrix.
    attends = any(info.name.startswith("query.") for info in matrices.values())
    heads: dict[str, list[int]] = {}
    for position, info in matrices.items():
        # A transformer's head starts with a square `dense`. The tied rest may not be listed.
        if attends or (info.name.endswith(".dense.weight") and len({*(info.shape or ())}) == 1):
            continue
        for name in (info.name, *info.other_names):
            if head := _head_of(name, has_blocks):
                heads.setdefault(head, []).append(position)
    if not heads:
        return _shaped_like_an_embedding(matrices, roles)
    found = []
    for positions in heads.values():
        shapes = {position: matrices[position].layer_shape or () for position in positions}
        inputs = Counter(shape[1] for shape in shapes.values())
        # In a head of several layers, those whose outputs another takes in are hidden.
        last = [
            position
            for position, shape in shapes.items()
            if inputs[shape[0]] <= (shape[0] == shape[1]) or "lora_" in matrices[position].name
        ]
        found += last or positions
    return found


def _head_of(name: str, has_blocks: bool) -> str | None:
    """The name of the head that holds this parameter, if any does."""
    name = _ADAPTER.sub("", name).removeprefix("base_model.model.")
    if _is_in_block(name) or words(name) & _HIDDEN_WORDS or ".value." in name:
        return None
    parts = name.split(".")
    if parts[0] in _TOP_LEVEL_HEADS or (parts[0] == "fc" and has_blocks):
        return parts[0]
    for depth, part in enumerate(parts):
        if part == "heads" and depth >= len(parts) - 2:  # One layer for all attention heads.
            continue
        snake = re.sub(r"(?<=[a-z])(?=[A-Z])", "_", part).lower()
        if _HEAD.fullmatch(re.sub(r"_?\d+$|_(w|weight|kernel)$", "", snake)):
            return ".".join(parts[: depth + 1])
    return None


def _is_in_block(name: str) -> bool:
    """Whether a numbered layer holds this parameter, as in `blocks.3.fc.weight`."""
    before = (found[1] for found in re.finditer(r"([A-Za-z]+)[._]?\d+\.(?=[^.]+\.)", name))
    return any(map(names_layers, before))


def _shaped_like_an_embedding(
    matrices: dict[int, ParameterInfo], roles: dict[int, str | None]
) -> list[int]:
    """A head of any name has an output for each row of an embedding, and no layer reads those."""
    tables = {x.layer_shape for i, x in matrices.items() if roles[i] == "embedding"}
    others = {i: x.layer_shape or () for i, x in matrices.items() if roles[i] != "embedding"}
    inputs = {shape[1] for shape in others.values()}
    found = [i for i, shape in others.items() if shape in tables and shape[0] not in inputs]
    return found if len(found) == 1 and not _is_in_block(matrices[found[0]].name) else []


def likely_kinds(infos: Sequence[ParameterInfo]) -> list[tuple[set[str], set[str]]]:
    """For parameters without their layers: the kinds that each has, and those that it may have."""
    norms = {"norm", *NORM_KINDS}
    weights = {owner(info.name): info for info in infos if leaf(info.name) in WEIGHTS}
    biased = {owner(info.name) for info in infos if leaf(info.name) in _BIASES}

    def kinds(info: ParameterInfo) -> tuple[set[str], set[str]]:
        layer = owner(info.name)
        weight = weights.get(layer, info) if leaf(info.name) in _BIASES else info
        ndim = len(weight.layer_shape or ())
        if not info.named:
            return set(), {"linear", "conv", "recurrent", *(["embedding"] if ndim > 1 else norms)}
        if names_a_norm(leaf(layer)):
            return {"norm", norm_trait(leaf(layer))}, set()
        if re.match(r"(weight|bias)_[ih]h", leaf(info.name)):
            return {"recurrent"}, set()
        if leaf(weight.name) not in WEIGHTS:
            # Such are the parameters that a model's `no_weight_decay()` lists.
            return set(), {"no_decay_method"} if info.role else set()
        if weight.role == "embedding":
            return {"embedding"}, set()
        if ndim == 2 and not words(layer) and layer not in biased:
            return set(), {"linear", "embedding"}
        if ndim > 1 or words(leaf(layer)) & {"dense", "linear", "fc", "proj"}:
            return {"conv" if ndim > 2 else "linear"}, set()
        return set(), norms

    return [kinds(info) for info in infos]
