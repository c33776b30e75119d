"""`paramwise_cfg`, as MMEngine's `DefaultOptimWrapperConstructor` reads it."""

import glob
import re

import optfactory as of
from optfactory.recipe.dialects import Config
from optfactory_dialects.chain import Section

_NORMS = {"kind": ["batch_norm", "instance_norm", "group_norm", "layer_norm"]}
# The offsets of a deformable convolution are left alone.
_NO_OFFSETS = {"exclude": "*.conv_offset.bias"}
_BIASES = {"match": ["bias", "*.bias"], **_NO_OFFSETS}
# The last that fits a parameter counts.
_DECAYS: dict[str, Section] = {
    "flat_decay_mult": {"min_ndim": 1, "max_ndim": 1, **_NO_OFFSETS},
    "bias_decay_mult": _BIASES,
    "norm_decay_mult": _NORMS,
}
_UNREAD = "MMEngine does not read this key, so it has no effect."


def read_groups(given: Config, optimizer: Section) -> list[Section]:
    """Return the recipe's group entries."""
    if "dwconv_decay_mult" in given:
        raise given.refusal(
            "dwconv_decay_mult",
            "A recipe cannot select depthwise convolutions. Name them in custom_keys.",
        )
    given.require("dcn_offset_lr_mult", 1)
    given.ignore("bypass_duplicate", why="a tied parameter is always updated once")
    entries: list[Section] = [
        selector | {"weight_decay": _decay(given, key, optimizer)}
        for key, selector in _DECAYS.items()
        if key in given
    ]
    if "bias_lr_mult" in given:
        entries += [_BIASES | {"lr_scale": given.number("bias_lr_mult")}, _NORMS | {"lr_scale": 1}]
    custom = given.section("custom_keys")
    # The longest key that is in a name counts, then the first in the alphabet, and no other rule.
    for key in sorted(sorted(custom.unread(), reverse=True), key=len):
        plain = {"lr_scale": 1.0, "weight_decay": optimizer.get("weight_decay")}
        own = _custom(custom.section(key), optimizer)
        changed = {name for entry in entries for name in entry}
        settings = {
            k: own.get(k, v) for k, v in plain.items() if own.get(k, v) != v or k in changed
        }
        if settings:
            entries.append(_containing(key) | settings)
    _caution_unread(given)
    return [entry | {"optional": True} for entry in entries]


def _containing(key: str) -> Section:
    """MMEngine puts a dot before the name of a parameter that the model itself holds."""
    if key.startswith(".") and "." not in key[1:]:
        return {"regex": rf"{re.escape(key)}|^{re.escape(key[1:])}[^.]*$"}
    return {"match": f"*{glob.escape(key)}*"}


def _decay(given: Config, key: str, optimizer: Section) -> float:
    if "weight_decay" not in optimizer:
        raise given.refusal(key, "MMEngine needs the optimizer to state weight_decay for this.")
    return float(optimizer["weight_decay"] * given.number(key))


def _custom(given: Config, optimizer: Section) -> Section:
    settings = {"lr_scale": given.number("lr_mult")} if "lr_mult" in given else {}
    if "decay_mult" in given:
        settings["weight_decay"] = _decay(given, "decay_mult", optimizer)
    if unread := list(given.unread()):
        options = {"betas", *of.load_recipe({"optimizer": optimizer}).optimizer.options}
        if key := next((key for key in unread if key in options), None):
            raise given.refusal(key, "Only lr_mult and decay_mult can be honoured here.")
    _caution_unread(given)
    return settings


def _caution_unread(given: Config) -> None:
    for key in list(given.unread()):
        if key in given and not key.startswith("_"):
            given.caution(key, _UNREAD)
