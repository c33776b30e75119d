"""ESPnet 1: the YAML files of `asr_train.py`, `lm_train.py` and their siblings.

Each script builds its optimizer in its own way, so the task is worked out from the keys.
"""

import glob
from collections.abc import Mapping
from typing import Any

from optfactory.options import REQUIRED, Choice, Option, spelled
from optfactory.recipe.dialects import Dialect, RunLength
from optfactory.recipe.dialects.common import Section, factor, recipe_of, sequence, words
from optfactory.recipe.dialects.config import Config, keys_of
from optfactory.recipe.dialects.optimizers import kind
from optfactory.recipe.dialects.signatures import ESPNET2, TIMM, marks_espnet1, names_classes

_CONVENTIONS = {False: "torch", True: "chainer"}
_LM_KEYS = {"gradclip", "batchsize", "schedulers", "maxlen", "epoch", "layer", "unit"}
_TRANSLATION_KEYS = frozenset(
    "lr_decay asr_weight mt_weight multilingual replace_sos tie_classifier".split()
)
# A config for Tacotron 2, the default TTS model, need not name it.
_TTS_KEYS = frozenset(
    "batch_sort_key bce_pos_weight cumulate_att_w econv_layers embed_dim postnet_layers "
    "prenet_layers reduction_factor use_guided_attn_loss use_masking zoneout_rate".split()
)
_SPEECH_KEYS = (
    *("lr", "eps", "eps-decay", "lr-decay", "weight-decay", "criterion"),
    *("transformer-lr", "transformer-warmup-steps", "noam-lr", "optimizer-warmup-steps"),
)


def _recognises(data: Mapping[Any, Any]) -> bool:
    keys = keys_of(data)
    if marks_espnet1(data):
        return "optimizer" not in keys and not keys & ESPNET2 and not names_classes(data)
    known = words(data, "opt") in ("adadelta", "adam", "noam", "sgd")
    return known and not keys & {"momentum", *TIMM}


def _convert(config: Config, run: RunLength) -> Section:
    module = str(config.value("model-module", ""))
    in_module = "chainer" if "chainer_backend" in module else "pytorch"
    chainer = config.pick("backend", {"pytorch": False, "chainer": True}, in_module)
    keys = keys_of(config.data)
    config.ignore("patience", why="early stopping is the training loop's")
    if "e2e_tts" in module or "e2e_vc" in module or (not module and keys & _TTS_KEYS):
        task = "tts"
    elif "e2e_st" in module or "e2e_mt" in module or keys & _TRANSLATION_KEYS:
        task = "translation"
    elif "e2e_asr" not in module and (keys & _LM_KEYS or config.data.get("opt") == "sgd"):
        return _language_model(config, chainer)
    else:
        task = "asr"
        if "lr" in config and "e2e_asr" not in module:
            # The other tasks read it only for Adam, which is the default of TTS.
            matters = config.peek("opt") in ("adam", None) and "mtlalpha" not in config
            (config.leave_out if matters else config.caution)(
                "lr",
                "The file is taken for ASR's, which does not read lr. If it is for TTS or "
                "translation, give its model-module.",
            )
    return _speech(config, task, module, chainer)


def _speech(config: Config, task: str, module: str, chainer: bool) -> Section:
    config.refuse_if_on("grad-noise", why="Gradient noise cannot be honoured.")
    names = ("adam", "noam") if task == "tts" else ("adadelta", "adam", "noam")
    name = config.get("opt", Choice(names[0], choices=names))
    if name == "noam":
        recipe = _noam(config, task, module, chainer)
    else:
        optimizer = _speech_optimizer(config, name, task, chainer)
        recipe = {"optimizer": optimizer, "schedules": _decay_when_worse(config, name, task)}
    config.ignore(*_SPEECH_KEYS, why=f"ESPnet does not pass it to {name} in this task")
    return recipe | {
        "groups": _frozen(config),
        "clip": _clip(config, "grad-clip", 1.0 if task == "tts" else 5.0, chainer),
        "accumulate": config.count("accum-grad", 1, low=1),
        "nonfinite": "skip",
    }


def _frozen(config: Config) -> list[Section]:
    listed = config.value("freeze-mods", "")
    names = list(map(str, listed)) if isinstance(listed, list) else str(listed).split(",")
    if spaced := [name for name in names if name.strip() not in ("", name)]:
        config.caution(
            "freeze-mods",
            f"ESPnet keeps the space in {spaced[0]!r}, so that name freezes nothing, here as "
            "there. To freeze it, remove the space.",
        )
    prefixes = [glob.escape(name) for name in names if name.strip() and name not in spaced]
    return [{"match": f"{prefix}*", "frozen": True, "optional": True} for prefix in prefixes]


def _speech_optimizer(config: Config, name: str, task: str, chainer: bool) -> Section:
    values = {}
    if name == "adadelta":
        values = {"rho": 0.95, "eps": config.number("eps", 1e-8)}
    elif task != "asr":
        values["lr"] = config.number("lr", 1e-3)
    if task == "tts":
        values["eps"] = config.number("eps", 1e-6)
    if not chainer:
        values["weight_decay"] = config.number("weight-decay", 1e-6 if task == "tts" else 0.0)
    return kind(name, _CONVENTIONS[chainer], **values)


def _decay_when_worse(config: Config, name: str, task: str) -> Section:
    """After a validation that is worse than the best, `eps` or `lr` shrinks."""
    if name == "adadelta":
        target, drop = "eps", config.get("eps-decay", factor(0.01))
    elif task == "translation":
        target, drop = "lr", config.get("lr-decay", factor(1.0))
    else:
        return {}
    choices = ("acc", "loss", "loss_eps_decay_only")
    criterion = config.get("criterion", Choice("acc", choices=choices))
    # A pure CTC model reports no accuracy.
    if task == "asr" and criterion == "acc" and config.number("mtlalpha", 0.5) == 1:
        return {}
    if criterion != "loss_eps_decay_only":
        config.caution(
            "criterion",
            f"When the validation {criterion} gets worse, ESPnet also reloads the best weights. "
            "An optimizer cannot: do that in the training loop.",
        )
    rule = {"factor": drop, "patience": 0, "threshold": 0.0, "ties_improve": True}
    mode = "max" if criterion == "acc" else "min"
    return {target: {"name": "plateau", "mode": mode, **rule}} if drop < 1 else {}


def _noam(config: Config, task: str, module: str, chainer: bool) -> Section:
    transducer = "transducer" in module or "noam-adim" in config
    rate, length = "transformer-lr", "transformer-warmup-steps"
    if transducer:
        # A transducer has its own spellings, and still takes the Transformer's.
        rate = _last_of(config, "noam-lr", rate)
        length = _last_of(config, "optimizer-warmup-steps", length)
    lr = config.number(rate, 1.0 if task == "tts" else 10.0)
    warmup = config.count(length, 4000 if task == "tts" else 25000, low=1)
    width = ("noam-adim", REQUIRED) if transducer else ("adim", 384 if task == "tts" else 320)
    size = config.count(*width, low=1)
    schedule = {"name": "noam", "model_size": size, "warmup_steps": warmup}
    return {
        "optimizer": kind("adam", _CONVENTIONS[chainer], lr=lr, beta2=0.98, eps=1e-9),
        # Chainer's extension sets the first rate twice.
        "schedule": sequence(schedule | {"steps": 1}, schedule) if chainer else schedule,
    }


def _last_of(config: Config, usual: str, other: str) -> str:
    """Of two spellings of one option, the later in the file wins."""
    written = [spelled(key) for key in config.data]
    stated = [key for key in (usual, other) if key in config]
    return max(stated, key=lambda key: written.index(spelled(key)), default=usual)


def _language_model(config: Config, chainer: bool) -> Section:
    options = {
        "sgd": {"lr": 1.0},
        "adam": {"lr": 1e-3, "beta1": 0.9, "beta2": 0.999},
        "adadelta": {"rho": 0.95, "eps": 1e-8},
    }
    name = config.get("opt", Choice("sgd", choices=tuple(options)))
    values = {key: config.number(key, default) for key, default in options[name].items()}
    values["weight_decay"] = config.number("weight-decay", 0.0)
    if chainer and values["weight_decay"]:
        raise config.refusal(
            "weight-decay", "On Chainer the decay is clipped too, which cannot be honoured."
        )
    listed = config.values("schedulers", Option(""), [])
    pairs = [pair if isinstance(pair, list) else str(pair).split("=") for pair in listed]
    schedules = dict(_lm_schedule(config, pair, values) for pair in pairs)
    inert = [key for key in config.unread() if spelled(key).startswith(("lr_noam", "lr_cosine"))]
    config.ignore("lr", "eps", "rho", "beta1", "beta2", *inert, why="nothing reads it")
    optimizer = kind(name, _CONVENTIONS[chainer], **values)
    recipe = recipe_of(optimizer, config.count("accum-grad", 1, low=1), skips=False)
    schedules = {key: schedule for key, schedule in schedules.items() if schedule}
    return recipe | {"schedules": schedules, "clip": _clip(config, "gradclip", 5.0, chainer)}


def _lm_schedule(config: Config, pair: list[str], values: Section) -> tuple[str, Section | None]:
    """The scheduler runs after each update, so the first one has the unscaled value."""
    if pair[1:] not in (["none"], ["noam"], ["cosine"]) or pair[0] not in ("lr", *values):
        expected = f"KEY=noam, KEY=cosine or KEY=none, with a KEY of {', '.join(values)}"
        raise config.refusal("schedulers", f"Expected {expected}.")
    key, shape = pair
    if shape == "none":
        return key, None
    warmup = config.count(f"{key}-{shape}-warmup", 1000, low=int(shape == "noam"))
    if shape == "noam":
        return key, {"name": "inverse_sqrt", "warmup_steps": warmup, "offset": -1}
    total = config.count(f"{key}-cosine-total", 100_000, low=1)
    # There is no ramp: the wave is only shifted, so that it peaks after the warm-up.
    wave = {"name": "cosine", "total_steps": total, "cycles": 0.5, "offset": -warmup % (2 * total)}
    return key, sequence({"name": "constant", "steps": 1}, wave)


def _clip(config: Config, key: str, default: float, chainer: bool) -> Section:
    return {"norm": config.number(key, default, above=True), **({"eps": 0.0} if chainer else {})}


espnet1 = Dialect(summary="ESPnet 1's training configs.", recognises=_recognises, convert=_convert)
