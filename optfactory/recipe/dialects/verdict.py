"""Decide whether a dialect read a file well enough for its recipe to stand for it."""

from optfactory.errors import ArgumentError
from optfactory.options import spelled
from optfactory.recipe.dialects.config import LEFT_OUT, Config
from optfactory.recipe.dialects.lookalikes import doubt
from optfactory.recipe.dialects.settings import setting_of
from optfactory.recipe.dialects.strays import account_for_strays, loop_sections, noted_settings

_OPTIMIZER_OR_RATE = {"optimizer", "arguments", "rate"}


def check_reading(config: Config, dialect: str, guessed: bool, recognised: bool) -> None:
    """Raise if a setting is lost or the file may be another program's, unless the user chose so.

    Naming the dialect does not help where the recipe would be the tool's defaults alone.
    """
    if not any(note.status in ("used", "defaulted") for note in config.notes.values()):
        return  # The dialect read `config.data` itself, so there is no account of its keys.
    account_for_strays(config, loop_sections(config))
    why = doubt(config, spelled(dialect))
    nothing = _nothing_read(config, dialect, recognised, doubted=bool(why))
    if not nothing and not (guessed and (config.lost or why)):
        return
    sentences = [*dict.fromkeys(config.lost.values()), why, nothing]
    first = next(iter(config.lost), None)
    if first:
        others = [n.key for n in config.notes.values() if LEFT_OUT in n.reason and n.key != first]
        subject = f"The other keys suggest {dialect}, which" if guessed else dialect
        sentences.insert(0, f"{subject} does not read {', nor '.join(['this one', *others])}.")
    if nothing:
        sentences.append("Write a recipe, or state the optimizer or its rate as that tool does.")
    else:
        without = f" without these keys. An override such as {first}=null leaves out one"
        sentences.append(
            f"Write a recipe, or pass dialect={dialect!r} (--dialect) to train as {dialect} would"
            f"{without if first else ''}."
        )
    error = ArgumentError(" ".join(filter(None, sentences)))
    error.path = (first,) if first else ()
    raise error


def _nothing_read(config: Config, dialect: str, recognised: bool, doubted: bool) -> str | None:
    """Say so if the recipe would owe nothing to the file, or not its optimizer and rate."""
    used = noted_settings(config, "used")
    read = {setting for setting, values in used.items() if any(v is not None for v in values)}
    lost = {setting_of(key.rpartition(".")[2]) for key in config.lost}
    if lost & {*_OPTIMIZER_OR_RATE, "other optimizer"} and not read & _OPTIMIZER_OR_RATE:
        return f"The dialect {dialect} read nothing about the optimizer, and would use defaults."
    if doubted:  # A key such as `fp16` or `epochs` alone does not make it the tool's file.
        read -= {None, "length"}
    if not read and (lost or doubted or not recognised):
        return f"The dialect {dialect} read nothing, and would use defaults."
    return None
