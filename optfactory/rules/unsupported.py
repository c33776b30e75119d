"""Arguments that frameworks take and portable rules do not, with what to do instead."""

from dataclasses import dataclass
from typing import Any


@dataclass(frozen=True)
class Unsupported:
    """A framework's argument that its convention accepts only at the framework's default."""

    default: Any
    advice: str

    def is_default(self, value: Any) -> bool:
        return type(value) is type(self.default) and bool(value == self.default)


_NATIVE = "For that, use the framework's own optimizer."
_AVERAGING = "Average the weights with a recipe's wrap: {name: ema, decay: ...}."
_DECAY_MASK = "Exempt parameters with a recipe's groups, as in {max_ndim: 1, weight_decay: 0}."
_STATE_DTYPE = Unsupported(None, "Use a recipe's state_dtype, on a backend that has it.")

BY_FRAMEWORK = {
    "keras": {
        "clipnorm": Unsupported(None, "Use a recipe's clip: {tensor_norm: ...}."),
        "global_clipnorm": Unsupported(None, "Use a recipe's clip: {norm: ...}."),
        "clipvalue": Unsupported(None, "Use a recipe's clip: {value: ...}."),
        "gradient_accumulation_steps": Unsupported(None, "Use a recipe's accumulate."),
        "loss_scale_factor": Unsupported(None, "Use the framework's loss scaling wrapper."),
        "use_ema": Unsupported(False, _AVERAGING),
        "ema_momentum": Unsupported(0.99, _AVERAGING),
        "ema_overwrite_frequency": Unsupported(
            None, "Use wrap: {name: ema, overwrite_every: ...}."
        ),
    },
    "optax": {
        "mask": Unsupported(None, _DECAY_MASK),
        "weight_decay_mask": Unsupported(None, _DECAY_MASK),
        "mu_dtype": _STATE_DTYPE,
        "accumulator_dtype": _STATE_DTYPE,
    },
}
"""What applies to all of a framework's optimizers. A `Convention` adds what is one rule's own."""

ADABOUND = {
    name: Unsupported(default, "It belongs to AdaBound. " + _NATIVE)
    for name, default in {"adabound": False, "final_lr": 0.1, "gamma": 1e-3}.items()
}
PARTIAL_CORRECTION = dict.fromkeys(
    ("bias_correction_mu", "bias_correction_nu"),
    Unsupported(True, "Both moments are bias-corrected. " + _NATIVE),
)
LARS_MASKS = {
    "weight_decay_mask": Unsupported(True, _DECAY_MASK),
    "trust_ratio_mask": Unsupported(True, "Give those parameters sgd, with a recipe's groups."),
}

KERAS_MUON = {
    **{
        f"muon_{letter}": Unsupported(value, "Use ns_coefficients.")
        for letter, value in zip("abc", (3.4445, -4.775, 2.0315), strict=True)
    },
    "rms_rate": Unsupported(0.2, "Use adjust_lr_fn."),
    "adam_lr_ratio": Unsupported(1, "Use lr_scale in the recipe's groups."),
    "exclude_layers": Unsupported(None, "Give those layers an optimizer in the recipe's groups."),
    "exclude_embeddings": Unsupported(True, "Embeddings always get AdamW."),
}
