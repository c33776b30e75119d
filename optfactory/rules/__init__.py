"""Update rules, and what a plugin needs to declare one. Nothing here imports a framework."""

from optfactory.options import REQUIRED, Choice, Count, Number, Numbers, Option, Switch
from optfactory.rules.common import (
    before_decay,
    beta,
    bias_correction,
    decay_options,
    epsilon,
    is_zero,
    learning_rate,
    moved,
    weight_decay,
    with_adjusted_step,
    with_weight_decay,
)
from optfactory.rules.declaration import Convention, Fallback, Rule, Slot, Update
from optfactory.rules.namespace import Array, Namespace, Values
from optfactory.rules.newton_schulz import newton_schulz_options, orthogonalised
from optfactory.rules.unsupported import Unsupported
from optfactory.rules.wrappers import Wrapper

__all__ = [
    "REQUIRED",
    "Array",
    "Choice",
    "Convention",
    "Count",
    "Fallback",
    "Namespace",
    "Number",
    "Numbers",
    "Option",
    "Rule",
    "Slot",
    "Switch",
    "Unsupported",
    "Update",
    "Values",
    "Wrapper",
    "before_decay",
    "beta",
    "bias_correction",
    "decay_options",
    "epsilon",
    "is_zero",
    "learning_rate",
    "moved",
    "newton_schulz_options",
    "orthogonalised",
    "weight_decay",
    "with_adjusted_step",
    "with_weight_decay",
]
