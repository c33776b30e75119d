"""Other packages' optimizer classes, and how their arguments become a recipe's section."""

from collections.abc import Mapping
from typing import Any, TypeAlias

from optfactory import registry
from optfactory.errors import at
from optfactory.recipe.dialects import Config
from optfactory.recipe.dialects.common import Section
from optfactory.rules import Rule

Table: TypeAlias = Mapping[str, Section | str]
"""Each name's `kind`, or why it is another method than any here."""

_EXTRAS = ("adan", "ademamix", "adopt", "mars", "normuon")
_STORAGE = "is_paged min_8bit_size block_size bf16_stochastic_round fp32_optimizer_states".split()
_INT8 = {"state_dtype": "int8", "note": "the same method with other rounding: the state is int8"}


def kind(name: str, convention: str | None = "torch", **more: Any) -> Section:
    """A rule, with a class's other defaults, a `note`, and arguments that `only` take one value."""
    return {"name": name, "convention": convention, **more}


_TORCH = "sgd adam adamw adamax nadam radam rmsprop adagrad adadelta adafactor asgd rprop"
TORCH = {name: kind(name) for name in _TORCH.split()}
FUSED_ADAM = kind("adamw", weight_decay=0.0, only={"bias_correction": True, "adam_w_mode": True})
FUSED_LAMB = kind("lamb", "deepspeed", only={"eps_inside_sqrt": False, "amsgrad": False})
_BITSANDBYTES = {
    "adam": kind("adamw", weight_decay=0.0, only={"amsgrad": False}),  # Its decay is AdamW's.
    "adamw": kind("adamw", only={"amsgrad": False}),
    "ademamix": kind("ademamix", None, weight_decay=0.01),
    "lion": kind("lion", None),
    "adagrad": kind("adagrad", only={"lr_decay": 0, "initial_accumulator_value": 0}),
    "rmsprop": kind("rmsprop", only={"momentum": 0, "centered": False}),
    "sgd": kind("sgd", only={"dampening": 0, "nesterov": False}),
}
# Paging moves the state between devices, and leaves the formula alone.
BITSANDBYTES = {
    f"{paged}{name}{bits}": plain | (_INT8 if bits == "8bit" else {})
    for name, plain in _BITSANDBYTES.items()
    for paged in ("", "paged")
    for bits in ("", "32bit", "8bit")
}
_LOW_BITS = "8bit", "4bit", "fp8"
TORCHAO = {name + bits: kind(name, **_INT8) for name in ("adam", "adamw") for bits in _LOW_BITS}


def pick_kind(config: Config, key: str, table: Table, default: Any, name: str = "") -> Section:
    """Return the kind of optimizer that a key, or else `name`, stands for."""
    found = table.get(name) or config.pick(key, table, default)
    if isinstance(found, str):
        raise config.refusal(key, f"This is another method than optfactory has: {found}.")
    if found["name"] in _EXTRAS and not registry.claims("optimizers", found["name"]):
        raise config.refusal(key, f"{found['name']} is a plugin's rule. Install optfactory-extras.")
    config.remark(key, found.get("note", ""))
    return {field: value for field, value in found.items() if field != "note"}


def optimizer_from(arguments: Config, kind: Section, **stated: Any) -> Section:
    """Return the optimizer section for a mapping whose unread keys all go to the constructor.

    `stated` holds the arguments that were read from elsewhere.
    """
    rule: Rule = registry.find("optimizers", kind["name"], Rule)
    for key, value in kind.get("only", {}).items():
        arguments.require(key, value)
    if "optim_bits" in arguments and arguments.count("optim_bits") == 8:
        kind = kind | {"state_dtype": "int8"}
        arguments.remark("optim_bits", _INT8["note"])
    arguments.ignore(*_STORAGE, why="only changes the storage")
    arguments.ignore("foreach", "fused", "set_grad_none", "fsdp_in_use", why="only changes speed")
    given = {key: arguments.value(key) for key in list(arguments.unread()) if key in arguments}
    convention = kind["convention"]
    with at(*arguments.path):
        values = rule.normalise(stated, convention) | rule.normalise(given, convention)
    arguments.ignore(*arguments.unread())
    filled = {key: option.default for key, option in rule.under(convention).options.items()}
    for key in filled:
        if key not in values:
            arguments.defaulted(key, kind.get(key, filled[key]))
    return filled | {key: value for key, value in kind.items() if key != "only"} | values
