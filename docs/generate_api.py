"""The API page, from the public names' docstrings. `generate.py` writes it."""

import inspect
import re
import textwrap

import optfactory
from optfactory import optim

SETUP = """\
The examples start from this model, which has gradients.

```python
import torch
import optfactory as of
from optfactory import optim

model = torch.nn.Linear(3, 1)
model(torch.ones(3)).backward()
```"""
FENCES = {"Example": "pycon", "Formula": "text"}


def public():
    """Each public function and class, by the name under which the examples use it."""
    own = [name for name in optim.__all__ if inspect.getmodule(getattr(optim, name)) is optim]
    return {f"of.{name}": getattr(optfactory, name) for name in optfactory.__all__} | {
        f"optim.{name}": getattr(optim, name) for name in own
    }


def signature(name, found):
    """Without annotations, which an editor shows."""
    parameters = inspect.signature(found).parameters.values()
    bare = [x.replace(annotation=x.empty) for x in parameters if x.name not in ("self", "cls")]
    return f"{name}{inspect.Signature(bare)}"


def markdown(doc):
    """A docstring's paragraphs, with its sections as lists or code."""
    for paragraph in inspect.cleandoc(doc).split("\n\n"):
        title, colon, body = paragraph.partition(":\n")
        body = textwrap.dedent(body)
        if not (colon and title.isalpha()):
            yield paragraph
        elif title in FENCES:
            yield f"```{FENCES[title]}\n{body}\n```"
        elif title == "Returns":
            yield f"**Returns:** {body}"
        else:
            items = re.sub(r"(?m)^(\S.*?): ", r"- `\1`: ", body)
            yield f"**{title}:**\n\n{items}"


def entry(name, found):
    yield f"## {name}"
    is_class = inspect.isclass(found)
    if not is_class or name.startswith("optim."):
        call = textwrap.fill(signature(name, found), 96, subsequent_indent="    ")
        yield f"```text\n{call}\n```"
    yield from markdown(found.__doc__)
    for key in vars(found) if is_class else ():
        if not key.startswith("_") and inspect.isroutine(method := getattr(found, key, None)):
            if callable(method) and method.__doc__:
                yield f"`{signature(key, method)}`: {' '.join(method.__doc__.split())}"


def blocks():
    return [SETUP, *(block for item in public().items() for block in entry(*item))]
