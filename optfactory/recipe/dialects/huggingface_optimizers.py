"""The optimizers that Hugging Face's `optim` names, with the arguments that each is given."""

import re

from optfactory.options import Option
from optfactory.recipe.dialects import Config, optimizers
from optfactory.recipe.dialects.common import Section, without_decay
from optfactory.recipe.dialects.optimizers import TORCH, Table, kind, optimizer_from, pick_kind

_BNB = (
    "adamw_bnb_8bit adamw_8bit paged_adamw_32bit paged_adamw_8bit lion_32bit lion_8bit ademamix "
    "paged_lion_32bit paged_lion_8bit ademamix_8bit paged_ademamix_32bit paged_ademamix_8bit "
    "rmsprop_bnb rmsprop_bnb_8bit rmsprop_bnb_32bit"
)
_ADAMW = "torch torch_fused torch_xla torch_npu_fused apex_fused"
_OPTIMIZERS: Table = {
    **{f"adamw_{name}": TORCH["adamw"] for name in _ADAMW.split()},
    **{f"adamw_torch_{bits}": optimizers.TORCHAO[f"adamw{bits}"] for bits in ("4bit", "8bit")},
    **{name: optimizers.BITSANDBYTES[re.sub("_|bnb", "", name)] for name in _BNB.split()},
    **{name: TORCH[name] for name in ("sgd", "adagrad", "rmsprop")},
    "adafactor": kind("adafactor", "transformers", relative_step=False, scale_parameter=False),
    "galore_adamw": kind("galore", "transformers"),
    "schedule_free_adamw": kind("schedule_free_adamw", None, note="evaluate in of.eval_weights"),
    **dict.fromkeys(("schedule_free_radam", "schedule_free_sgd"), "only AdamW is schedule-free"),
    **dict.fromkeys(("galore_adamw_8bit", "galore_adafactor"), "GaLore runs its own AdamW alone"),
}
_OPTIM_ARGS = {
    "sgd": "momentum dampening nesterov",
    "adagrad": "lr_decay eps",
    "rmsprop": "momentum alpha eps centered",
    "ademamix": "beta1 beta2 beta3 alpha eps t_alpha t_beta3",
    "galore": "rank update_proj_gap scale proj_type",
    "schedule_free_adamw": "r weight_lr_power",
}
_UNDECAYED = [{"regex": r"(?i)bias|layernorm|rmsnorm|(^|[._])norm($|\.)"}, {"kind": "layer_norm"}]


def read_betas(config: Config) -> tuple[float, float]:
    """Return Adam's betas."""
    first = config.number("adam_beta1", 0.9, high=1, below=True)
    return first, config.number("adam_beta2", 0.999, high=1, below=True)


def read_optimizer(config: Config) -> tuple[Section, list[Section]]:
    """Return the optimizer, and the groups that the Trainer gives it."""
    older = "adafactor" if "adafactor" in config and config.flag("adafactor") else ""
    chosen = pick_kind(config, older or "optim", _OPTIMIZERS, "adamw_torch", older)
    name, values = chosen["name"], {"lr": config.number("learning_rate", 5e-5)}
    if name != "galore":
        values["weight_decay"] = config.number("weight_decay", 0.0)
    if name in ("adamw", "ademamix", "schedule_free_adamw", "lion"):
        values["betas"] = read_betas(config)
        values |= {} if name == "lion" else {"eps": config.number("adam_epsilon", 1e-8)}
    if name == "schedule_free_adamw":
        values["warmup_steps"] = config.number("warmup_steps", 0)
    read = _OPTIM_ARGS.get(name, "").split()
    pairs = str(config.value("optim_args", "") if read else "").replace(" ", "").split(",")
    given = {key: value for key, _, value in (pair.partition("=") for pair in pairs) if key in read}
    optimizer = optimizer_from(Config(given, ("optim_args",), config.root), chosen, **values)
    groups = _projected(config, optimizer) if name == "galore" else []
    unread = "optim optim_args optim_target_modules weight_decay adam_beta1 adam_beta2 adam_epsilon"
    config.ignore(*unread.split(), why=f"{name} does not read it")
    return optimizer, groups + without_decay(optimizer, _UNDECAYED)


def _projected(config: Config, optimizer: Section) -> list[Section]:
    """A lone target is a pattern of a linear layer's whole name. A listed one may be a part too."""
    targets = list(map(str, config.values("optim_target_modules", Option(""))))
    patterns = [".*" if one in ("all-linear", "all_linear") else one for one in targets]
    if isinstance(config.peek("optim_target_modules"), list):
        patterns = [f"{one}|.*{re.escape(one)}.*" for one in targets]
    chosen = {"kind": "linear", "regex": rf"^({'|'.join(patterns)})\.weight$"}
    return [{"rank": 0}, chosen | {"rank": optimizer["rank"]}]
