"""axolotl's YAML. It fills in Hugging Face's `TrainingArguments`, so that dialect does the rest."""

import glob
import math
import re
from collections.abc import Mapping
from functools import cache
from importlib.metadata import entry_points
from typing import Any

from optfactory.errors import OptFactoryError
from optfactory.recipe.dialects import Config, Dialect, RunLength

Section = dict[str, Any]

_MARKS = {"datasets", "pretraining_dataset", "sequence_len", "micro_batch_size"}
_PASSED_ON = (
    "optimizer optim_args optim_target_modules learning_rate weight_decay adam_beta1 adam_beta2 "
    "adam_epsilon lr_scheduler lr_scheduler_kwargs max_grad_norm gradient_accumulation_steps "
    "deepspeed"
).split()
_TRAINERS_NAMES = {"optimizer": "optim", "lr_scheduler": "lr_scheduler_type"}
_DEFAULTS = {"optimizer": "adamw_torch_fused", "lr_scheduler": "cosine"}
_REFUSED = {
    "loraplus_lr_ratio": "LoRA+ cannot be honoured. Give *lora_B* an lr_scale in a recipe.",
    "relora": "ReLoRA resets the optimizer's state, which a recipe cannot.",
    "relora_steps": "ReLoRA resets the optimizer's state, which a recipe cannot.",
    "jagged_restart_steps": "A schedule with jagged restarts cannot be honoured.",
    "lisa_n_layers": "LISA freezes other layers as it goes, which a recipe cannot.",
}
_PLUGINS = {
    "grokfast": "filters the gradients",
    "spectrum": "chooses the layers to train",
    "hatchery": "trains on a remote service",
}
_UNUSED = (
    "adam_beta3 adam_epsilon2 dion_lr dion_momentum lr_div_factor loraplus_lr_embedding "
    "cosine_min_lr_ratio cosine_constant_lr_ratio lr_quadratic_warmup warmup_steps warmup_ratio "
    "jagged_restart_warmup_steps relora_warmup_steps embedding_lr embedding_lr_scale lr_groups"
).split()
# Public configs have these, and axolotl drops them without a word.
_MISSPELT = {"adam_eps": "adam_epsilon", "eta_min": "cosine_min_lr_ratio"}
_EMBEDDINGS = ["*embed_tokens*", "*lm_head*", "*modules_to_save.default.weight"]
_MULTIMODAL = (
    r"(^|\.)(vision_(tower|model|encoder)|audio_(tower|model)|embed_(vision|audio)|visual|"
    r"multi_modal_projector)(\.|$)"
)


def _recognises(data: Mapping[Any, Any]) -> bool:
    return "base_model" in data and not _MARKS.isdisjoint(data)


def _convert(config: Config, run: RunLength) -> Section:
    _check(config)
    scheduler = str(config.value("lr_scheduler", "cosine")).strip().lower().replace("-", "_")
    decays = scheduler not in ("constant", "constant_with_warmup", "reduce_lr_on_plateau")
    total = _total(config, run) if decays else _max_steps(config) or run.total_steps
    # DeepSpeed's schedulers and Schedule-Free take the warm-up too.
    takers = config.is_on("deepspeed") or "schedule_free" in str(config.peek("optimizer"))
    warmup = _warmup(config, run) if decays or takers or "warmup" in scheduler else 0
    fp16 = config.flag("fp16") and config.peek("bf16") in (None, False, "auto")
    recipe, read = _as_trainer(config, run, max_steps=total, warmup_steps=warmup, fp16=fp16)
    if scheduler == "cosine" and "lr_scheduler_type" in read and total:
        if own := _own_cosine(config, recipe["optimizer"]["lr"], warmup, total):
            recipe["schedules"] = {"lr": own}
    rates = _rates(config) if "optim" in read else []
    recipe["groups"] = [*recipe.get("groups", ()), *rates, *_frozen(config)]
    config.ignore(*_UNUSED, why="this optimizer and schedule do not read it")
    return recipe


def _check(config: Config) -> None:
    config.number("learning_rate")
    if isinstance(config.peek("optimizer"), Mapping):
        raise config.refusal("optimizer", "This is a name alone. Set learning_rate and the like.")
    for key, why in _REFUSED.items():
        config.refuse_if_on(key, why=why)
    for key, meant in _MISSPELT.items():
        if key in config:
            config.caution(key, f"axolotl has no such key, so it has no effect. See {meant}.")
    for plugin in _texts(config, "plugins"):
        if not (found := re.match(r"axolotl\.integrations\.(\w+)", plugin)):
            config.caution("plugins", f"What {plugin} does to the optimizer is left out.")
        elif found[1] in _PLUGINS:
            raise config.refusal("plugins", f"{plugin} {_PLUGINS[found[1]]}, which is left out.")
    if "batch_size" in config and "gradient_accumulation_steps" not in config:
        if config.count("batch_size") != config.count("micro_batch_size", 1):
            raise config.refusal(
                "batch_size",
                "Some releases of axolotl accumulate up to this size, and others do not. State "
                "gradient_accumulation_steps.",
            )


def _texts(config: Config, key: str) -> list[str]:
    value = config.value(key) if key in config else []
    listed = value if isinstance(value, list) else [value]
    if not all(isinstance(item, str) and item for item in listed):
        raise config.refusal(key, "Expected a list of names.")
    return listed


@cache
def _trainer() -> Dialect:
    found: Dialect = entry_points(group="optfactory.dialects")["huggingface"].load()
    return found


def _as_trainer(config: Config, run: RunLength, **derived: Any) -> tuple[Section, set[str]]:
    """Return the Trainer's recipe, and the keys that it read. The report has axolotl's names."""
    given = _DEFAULTS | {key: config.peek(key) for key in _PASSED_ON if key in config}
    if isinstance(extra := given.get("optim_args"), Mapping):
        given["optim_args"] = ",".join(f"{key}={value}" for key, value in extra.items())
    derived["num_train_epochs"] = config.peek("num_epochs") or 1
    derived["bf16"] = not derived["fp16"] and config.peek("bf16") not in (None, False)
    arguments = Config({_TRAINERS_NAMES.get(key, key): given[key] for key in given} | derived)
    names = {theirs: config.name(own) for own, theirs in _TRAINERS_NAMES.items()}
    try:
        recipe = dict(_trainer().convert(arguments, run))
    except OptFactoryError as error:
        error.path = tuple(names.get(str(key), key) for key in error.path)
        raise
    for place, note in arguments.notes.items():
        if note.key in derived:
            continue
        key = names.get(note.key, note.key)
        status = "defaulted" if key in _DEFAULTS and key not in config else note.status
        config.notes[key + place.removeprefix(note.key)] = note._replace(key=key, status=status)
    config.lost.update(arguments.lost)
    config.ignore(*_PASSED_ON, why="the Trainer does not read it")
    return recipe, {n.key for n in arguments.notes.values() if n.status == "used"}


def _in_epochs(config: Config, run: RunLength) -> int | None:
    if not run.steps_per_epoch:
        return None
    return math.ceil(float(config.number("num_epochs", 1.0, above=True)) * run.steps_per_epoch)


def _max_steps(config: Config) -> int:
    return max(int(config.count("max_steps", 0, low=-1)), 0)


def _total(config: Config, run: RunLength) -> int:
    if total := _max_steps(config) or run.total_steps or _in_epochs(config, run):
        return total
    raise config.refusal(
        "max_steps",
        "The schedule needs the length of the run, which the file does not give. Pass "
        "total_steps= (--total-steps) or steps_per_epoch=, counted in updates.",
    )


def _warmup(config: Config, run: RunLength) -> int:
    """axolotl rounds a share of the run down, unless it leaves the share to the Trainer."""
    if config.is_on("warmup_steps") and config.is_on("warmup_ratio"):
        raise config.refusal("warmup_ratio", "axolotl refuses this beside warmup_steps. Keep one.")
    if "warmup_steps" in config:
        if 0 < (share := config.number("warmup_steps")) < 1:
            return math.ceil(float(share) * _total(config, run))
        steps = config.count("warmup_steps")
    elif config.peek("rl") in ("grpo", "ebft"):
        return math.ceil(float(config.number("warmup_ratio", 0.03, high=1)) * _total(config, run))
    else:
        steps = int(config.number("warmup_ratio", 0.03, high=1) * _warmup_base(config, run))
        steps = steps if "warmup_ratio" in config else min(steps, 100)
    return 2 if steps == 1 else int(steps)


def _warmup_base(config: Config, run: RunLength) -> int:
    """The length that the warm-up is a share of. The dataset's counts, even beside `max_steps`."""
    total = _total(config, run)
    if not _max_steps(config) or config.is_on("pretraining_dataset") or config.is_on("streaming"):
        return total
    if (epochs := _in_epochs(config, run)) is None:
        config.caution(
            "max_steps",
            "The warm-up is taken as a share of this, but axolotl may take it of num_epochs. Pass "
            "steps_per_epoch= to be sure.",
        )
        return total
    return epochs if config.is_on("rl") else min(epochs, total)


def _own_cosine(config: Config, lr: float, warmup: int, total: int) -> Section | None:
    """axolotl's variants of the Trainer's cosine."""
    end = max(total, warmup + 1)
    if "lr_quadratic_warmup" in config and not config.is_on("rl"):
        if config.flag("lr_quadratic_warmup"):
            rise = [{"name": "quadratic_rise", "steps": warmup}] if warmup else []
            fall = {"name": "cosine", "total_steps": end - warmup, "cycles": 0.5}
            return {"name": "sequence", "phases": [*rise, fall]}
    if not config.is_on("cosine_min_lr_ratio"):
        return None
    floor = lr * config.number("cosine_min_lr_ratio", high=1)
    cosine = {"name": "cosine", "warmup_steps": warmup, "warmup_from": 0.0, "min_lr": floor}
    if not (share := config.number("cosine_constant_lr_ratio", 0.0, high=1)):
        return cosine | {"total_steps": end, "cycles": 0.5}
    if int(share * total) <= warmup:
        raise config.refusal("cosine_constant_lr_ratio", "The decay would end within the warm-up.")
    return cosine | {"total_steps": int(share * total)}


def _rates(config: Config) -> list[Section]:
    """With any of these keys, embeddings lose their decay. `lr_groups` pass over the undecayed."""
    if not any(key in config for key in ("embedding_lr", "embedding_lr_scale", "lr_groups")):
        return []
    lr = config.number("learning_rate", above=True)
    rates: dict[str, float] = {}
    listed = config.section("lr_groups")
    for group in map(listed.section, list(listed.unread())):
        group.value("name")
        rates |= dict.fromkeys(_texts(group, "modules"), group.number("lr"))
    entries = [
        {"match": f"*{glob.escape(part)}*", "lr_scale": rate / lr}
        for part, rate in reversed(rates.items())  # The first that fits counts.
    ]
    if rates:
        plain = Config({"weight_decay": 1.0, "lr_scheduler_type": "constant"})
        undecayed = _trainer().convert(plain, RunLength())["groups"]
        entries += [entry | {"lr_scale": 1.0} for entry in undecayed]
    scale = config.number("embedding_lr_scale", 0.0) or config.number("embedding_lr", 0.0) / lr
    entries.append({"match": _EMBEDDINGS, "lr_scale": scale or 1.0, "weight_decay": 0.0})
    return [entry | {"optional": True} for entry in entries]


def _frozen(config: Config) -> list[Section]:
    entries: list[Section] = []
    if patterns := _texts(config, "unfrozen_parameters"):
        if any(re.search(r".\[\d*(:\d*)?\]$", pattern) for pattern in patterns):
            raise config.refusal("unfrozen_parameters", "A recipe cannot freeze part of a tensor.")
        # There, a dot is a dot unless a plus follows it.
        trained = [re.sub(r"\.(?!\+)", r"\\.", pattern) for pattern in patterns]
        entries += [{"frozen": True}, {"regex": [f"^(?:{x})" for x in trained], "frozen": False}]
    if "freeze_mm_modules" in config and config.flag("freeze_mm_modules"):
        entries.append({"regex": _MULTIMODAL, "frozen": True, "optional": True})
    return entries


axolotl = Dialect(
    summary="axolotl's training YAML.",
    recognises=_recognises,
    convert=_convert,
    outranks=("huggingface", "deepspeed"),
    interface=1,
)
