"""Keys that sound like optimization settings, but that a dialect did not read.

Many programs share a few keys with a known tool. Reading one's file as that tool's would lose the
rest of its settings.
"""

import re
from collections.abc import Iterator, Mapping

from optfactory.options import spelled
from optfactory.recipe.dialects.config import Config

LOOP_SECTION = re.compile(
    r"(train(ing|er)?|optimi[sz]ation|solver|hparams|hyperparameters)(_(args|cfg|conf(ig)?|params))?"
)
_SETTINGS = {
    "optimizer": r"opt(im(i[sz]er)?)?(_(name|type|cls|class))?",
    "arguments": r"opt(im(i[sz]er)?)?_(args|kwargs|cfg|conf(ig)?|params)",
    "scheduler": r"(lr_?)?sched(uler?)?s?(_(name|type|cls|class))?|lr_(policy|decay\w*)",
    "rate": r"((base|init|initial|max|peak)_)?(lr|learning_rate)",
    "other rate": r"\w+_(lr|learning_rate)",
    "decay": r"weight_decay|wd",
    "momentum": r"momentum|nesterov",
    "betas": r"((adam|opt)_)?beta(s|_?[12])",
    "epsilon": r"(adam|opt)_eps(ilon)?",
    "clipping": r"(max_)?grad(ient)?_?(clip|norm)\w*|clip_?(grad\w*|norm|value)?|max_norm",
    "accumulation": r"(grad(ient)?_)?accum\w*|update_freq",
    "warm-up": r"(?!profil)(\w+_)?warm_?up(_\w+)?",
    "length": r"((n|num|max|num_train)_)?epochs?",
}


def setting_of(key: str) -> str | None:
    """The optimization setting that a key's name suggests."""
    return next(
        (name for name, form in _SETTINGS.items() if re.fullmatch(form, spelled(key))), None
    )


def strays(config: Config, sections: list[Config]) -> Iterator[tuple[Config, str, bool]]:
    """Yield each stray key's section and name, and whether no key that was read stands for it."""
    used, defaulted = _settings(config, "used") - {"other rate"}, _settings(config, "defaulted")
    for section in sections:
        for key in list(section.unread()):
            setting, value = setting_of(key), section.data.get(key)
            if setting is None or (setting == "length" and setting not in defaulted):
                continue
            if key == "clip" and isinstance(value, str | Mapping):  # The image model.
                continue
            yield section, key, setting not in used and value not in (None, "", [], {})


def _settings(config: Config, status: str) -> set[str | None]:
    keys = [note.key for note in config.notes.values() if note.status == status]
    return {setting_of(part) for key in keys for part in key.split(".")}


def check_strays(config: Config, dialect: str, guessed: bool) -> None:
    """Report stray keys. One that would be lost is an error, unless the user named the dialect."""
    if not any(note.status in ("used", "defaulted") for note in config.notes.values()):
        return  # The dialect read `config.data` itself, so there is no account of its keys.
    inner = [
        config.section(key)
        for key in list(config.unread())
        if LOOP_SECTION.fullmatch(spelled(key)) and isinstance(config.peek(key), Mapping)
    ]
    for section, key, lost in strays(config, [config, *inner]):
        if lost and guessed:
            raise section.refusal(
                key,
                f"The other keys suggest {dialect}, which does not read this one. Write it as that "
                f"tool does, or pass dialect={dialect!r} (--dialect) to leave it out.",
            )
        section.ignore(key, why=f"{dialect} does not read it")
