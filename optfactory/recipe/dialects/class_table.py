"""What the class paths in a config stand for. They are looked up here, and never imported."""

from typing import Any

from optfactory.errors import shown
from optfactory.recipe.dialects.common import Section, run_total
from optfactory.recipe.dialects.config import Config
from optfactory.recipe.dialects.huggingface_schedulers import WARMED_SCHEDULERS, Timing
from optfactory.recipe.dialects.torch_schedulers import TORCH_SCHEDULERS, Reader, Schedules
from optfactory.recipe.schedules.spec import RunLength

_TORCH_OPTIMIZERS = (
    "SGD ASGD Adam AdamW Adamax NAdam RAdam RMSprop Rprop Adagrad Adadelta Adafactor".split()
)

OPTIMIZERS: dict[str, Section] = {
    **{
        f"{module}{name}": {"name": name.lower()}
        for name in _TORCH_OPTIMIZERS
        for module in ("", "torch.optim.", f"torch.optim.{name.lower()}.", "optfactory.optim.")
    },
    # Paging moves the state between devices, and leaves the formula alone.
    **{
        f"bitsandbytes.optim.{name}": {"name": "adamw"}
        for name in ("AdamW", "AdamW32bit", "PagedAdamW", "PagedAdamW32bit")
    },
    "lion_pytorch.Lion": {"name": "lion", "convention": None},
}


def _warmed(name: str) -> Reader:
    def read(args: Config, optimizer: Section, run: RunLength) -> Schedules:
        def total() -> int:
            key = "num_training_steps"
            return int(args.count(key, low=1)) if key in args else run_total(args, key, run)

        timing = Timing(optimizer["lr"], args.count("num_warmup_steps"), total)
        schedule = WARMED_SCHEDULERS[name](args, timing)
        args.ignore("num_training_steps")
        return {"lr": schedule}

    return read


_TRANSFORMERS_FUNCTIONS = {
    "get_linear_schedule_with_warmup": "linear",
    "get_cosine_schedule_with_warmup": "cosine",
    "get_cosine_with_hard_restarts_schedule_with_warmup": "cosine_with_restarts",
    "get_polynomial_decay_schedule_with_warmup": "polynomial",
    "get_constant_schedule_with_warmup": "constant_with_warmup",
    "get_inverse_sqrt_schedule": "inverse_sqrt",
    "get_wsd_schedule": "warmup_stable_decay",
}
_TORCHTUNE_MODULES = ("modules", "modules.lr_schedulers", "training", "training.lr_schedulers")

SCHEDULERS: dict[str, Reader] = {
    **{
        f"{module}{name}": reader
        for name, reader in TORCH_SCHEDULERS.items()
        for module in ("", "torch.optim.lr_scheduler.", "optfactory.optim.lr_scheduler.")
    },
    **{
        f"{module}.cli.reducelronplateau": TORCH_SCHEDULERS["reducelronplateau"]
        for module in ("lightning.pytorch", "pytorch_lightning", "pytorch_lightning.utilities")
    },
    **{
        f"{module}.{function}": _warmed(name)
        for function, name in _TRANSFORMERS_FUNCTIONS.items()
        for module in ("transformers", "transformers.optimization")
    },
    **{
        f"torchtune.{module}.get_cosine_schedule_with_warmup": _warmed("cosine")
        for module in _TORCHTUNE_MODULES
    },
}


def look_up(node: Config, key: str, table: dict[str, Any]) -> Any:
    """Return the table's entry for the path under `key`."""
    path = str(node.value(key)).strip()
    for known, entry in table.items():
        if known.lower() == path.lower():
            return entry
    names = ", ".join(sorted({known.split(".")[-1].lower() for known in table}))
    raise node.refusal(key, f"{shown(path)} cannot be honoured. The known classes are {names}.")
