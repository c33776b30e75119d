"""What the class paths in a config stand for. They are looked up here, and never imported."""

from collections.abc import Mapping
from typing import Any

from optfactory import registry
from optfactory.errors import shown
from optfactory.recipe.dialects import Config, RunLength, optimizers
from optfactory.recipe.dialects.common import Section, run_total
from optfactory.recipe.dialects.huggingface_schedulers import WARMED_SCHEDULERS, Timing
from optfactory.recipe.dialects.optimizers import kind
from optfactory.recipe.dialects.torch_schedulers import TORCH_SCHEDULERS, Reader, Schedules


def _paths(modules: str, names: Mapping[str, Any]) -> dict[str, Any]:
    """Each name under each module, in lower case. `{}` stands for the name, and `.` for none."""
    pairs = [(module.format(name), name) for module in modules.split() for name in names]
    return {f"{module}.{name}".lstrip("."): names[name] for module, name in pairs}


_TORCH = optimizers.TORCH | {"muon": kind("muon")}
_OWN = {name.replace("_", ""): kind(name, None) for name in registry.names("optimizers")}
_TIMM = {name: kind(name, "timm") for name in ("adopt", "lars", "mars")}
_TIMM |= {name: kind(name, None) for name in ("adan", "lion")}
_ADAFACTOR = kind("adafactor", "transformers", only={"warmup_init": False})
OPTIMIZERS: dict[str, Section] = {
    **_paths(". torch.optim torch.optim.{}", _TORCH),
    **_paths("optfactory.optim", _OWN | _TORCH),
    **_paths("bitsandbytes.optim", optimizers.BITSANDBYTES),
    **_paths("torchao.optim torchao.prototype.low_bit_optim", optimizers.TORCHAO),
    **_paths("timm.optim timm.optim.{}", _TIMM),
    **_paths("transformers transformers.optimization", {"adafactor": _ADAFACTOR}),
    **_paths("apex.optimizers deepspeed.ops.adam", {"fusedadam": optimizers.FUSED_ADAM}),
    **_paths("prodigyopt prodigyopt.{}", {"prodigy": kind("prodigy", None, only={"slice_p": 1})}),
    "deepspeed.ops.adam.deepspeedcpuadam": optimizers.FUSED_ADAM,
    "deepspeed.ops.lamb.fusedlamb": optimizers.FUSED_LAMB,
    "lion_pytorch.lion": kind("lion", None),
    "schedulefree.adamwschedulefree": kind("schedule_free_adamw", None),
    "soap.soap": kind("soap", None),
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


_WARMED = {
    **{f"get_{name}_schedule_with_warmup": _warmed(name) for name in ("linear", "cosine")},
    "get_cosine_with_hard_restarts_schedule_with_warmup": _warmed("cosine_with_restarts"),
    "get_polynomial_decay_schedule_with_warmup": _warmed("polynomial"),
    "get_constant_schedule_with_warmup": _warmed("constant_with_warmup"),
    "get_inverse_sqrt_schedule": _warmed("inverse_sqrt"),
    "get_wsd_schedule": _warmed("warmup_stable_decay"),
}
_CLI = "lightning.pytorch.cli pytorch_lightning.cli pytorch_lightning.utilities.cli"
_TORCHTUNE = " ".join(f"torchtune.{m} torchtune.{m}.lr_schedulers" for m in ("modules", "training"))
SCHEDULERS: dict[str, Reader] = {
    **_paths(". torch.optim.lr_scheduler optfactory.optim.lr_scheduler", TORCH_SCHEDULERS),
    **_paths(_CLI, {"reducelronplateau": TORCH_SCHEDULERS["reducelronplateau"]}),
    **_paths("transformers transformers.optimization", _WARMED),
    **_paths(_TORCHTUNE, {"get_cosine_schedule_with_warmup": _warmed("cosine")}),
}


def known_path(node: Config, key: str, table: Mapping[str, Any]) -> str:
    """Return the path under `key` as the table spells it."""
    path = str(node.value(key)).strip()
    if path.lower() not in table:
        known = ", ".join(sorted({one.rpartition(".")[0].split(".")[0] for one in table} - {""}))
        raise node.refusal(key, f"{shown(path)} cannot be honoured. Some classes of {known} can.")
    return path.lower()
