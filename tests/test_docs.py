"""Run every example in the README and the manual, page by page."""

import doctest
import inspect
import re
import runpy
import sys
from pathlib import Path
from types import ModuleType

import pytest

from optfactory import registry

ROOT = Path(__file__).parent.parent
BLOCK = re.compile(r'^```(\w+)(?: title="(.+?)")?\n(.*?)^```$', re.MULTILINE | re.DOTALL)
PAGES = [ROOT / "README.md", *sorted((ROOT / "docs").rglob("*.md"))]
PAGES += [ROOT / "plugins/optfactory-dialects/README.md"]
PUBLIC = runpy.run_path(str(ROOT / "docs/generate_api.py"))["public"]()


@pytest.mark.parametrize("page", PAGES, ids=lambda page: str(page.relative_to(ROOT)))
def test_examples_run_and_links_resolve(page, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.syspath_prepend(tmp_path)
    monkeypatch.setattr(registry, "_registered", dict(registry._registered))
    module = ModuleType("page")
    monkeypatch.setitem(sys.modules, "page", module)
    text = page.read_text()
    for language, title, code in BLOCK.findall(text):
        if title:
            Path(title).parent.mkdir(parents=True, exist_ok=True)
            Path(title).write_text(code)
        elif language == "python":
            exec(compile(code, str(page), "exec"), vars(module))
        elif language == "pycon":
            test = doctest.DocTestParser().get_doctest(code, vars(module), page.name, None, 0)
            runner = doctest.DocTestRunner(
                optionflags=doctest.ELLIPSIS | doctest.NORMALIZE_WHITESPACE
            )
            assert not runner.run(test, clear_globs=False).failed
            vars(module).update(test.globs)
    for link in re.findall(r"\]\((?!https?:)([^)#]+)", BLOCK.sub("", text)):
        assert (page.parent / link).exists(), link


@pytest.mark.parametrize("name", PUBLIC)
def test_a_public_name_has_its_arguments_errors_and_an_example(name):
    found = PUBLIC[name]
    doc = inspect.cleandoc(found.__doc__)
    assert "\nExample:\n    >>> " in doc
    if inspect.isfunction(found) or name.startswith("optim."):
        assert "\nRaises:\n" in doc
        described = re.findall(r"\w+", " ".join(re.findall(r"(?m)^    (\S.*?): ", doc)))
        assert inspect.signature(found).parameters.keys() <= set(described)
