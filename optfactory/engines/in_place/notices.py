"""Tell the user why training is slower than it could be, without ever stopping it."""

import logging
import warnings

from optfactory.errors import EngineError, OptFactoryWarning

_said: set[str] = set()


def say_once(message: str, topic: str | None = None) -> None:
    """Warn once in this process for each topic, which by default is the message."""
    if (topic or message) in _said:
        return
    _said.add(topic or message)
    try:
        warnings.warn(message, OptFactoryWarning, stacklevel=2)
    except OptFactoryWarning:  # Under `-W error`. The results are right, so training goes on.
        logging.getLogger("optfactory").warning(message)


def no_kernel(engine: str, reason: str) -> None:
    """A kernel cannot run: raise if one was asked for, and else say so."""
    if engine == "fused":
        raise EngineError(f"engine='fused' cannot run, because {reason}.")
    message = f"The optimizer runs unfused, which is slower, because {reason}."
    say_once(message)
