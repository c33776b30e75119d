"""Read parameters' dotted names, and find them by glob or regular expression."""

import fnmatch
import re
from collections.abc import Iterable, Sequence
from functools import cached_property, lru_cache

from optfactory.recipe.parameters import ParameterInfo
from optfactory.recipe.patterns import check_finishes

EMBEDDING_WORDS = frozenset(
    "emb embd embed embeds embedder embedding embeddings posemb posembed wte wpe".split()
)
TOKEN_WORDS = frozenset("cls tok token tokens pos position positions positional".split())
WEIGHTS = ("weight", "kernel", "w", "W")
# Indexing the names costs about as much as scanning them this often.
_SCANS_PER_INDEX = 32


@lru_cache(maxsize=4096)
def words(name: str) -> frozenset[str]:
    """The words of a name in snake case or camel case, without its digits."""
    return frozenset(word.lower() for word in re.findall(r"[A-Z]+(?![a-z])|[A-Z]?[a-z]+", name))


def owner(name: str) -> str:
    """The name of the layer that holds a parameter."""
    return name.rpartition(".")[0]


def leaf(name: str) -> str:
    """A parameter's name within its layer."""
    return name.rpartition(".")[2]


def names_layers(part: str) -> bool:
    """Whether a part of a name is what models call their layers, as `blocks` or `EncoderLayer_`."""
    return re.search(r"(block|layer|stage)s?_?$|^h_?$", part.lower()) is not None


def names_a_norm(part: str) -> bool:
    return "norm" in part.lower() or bool(words(part) & {"ln", "bn", "gn"})


class NameIndex:
    """Finds parameters by any of their names. Many patterns cost time in proportion to matches."""

    def __init__(self, infos: Sequence[ParameterInfo]) -> None:
        self._infos = infos
        self._scans = 0

    def glob(self, glob: str) -> set[int]:
        """The positions of the parameters whose whole name fits."""
        if not re.search(r"[*?[]", glob):
            return set(self._positions.get(glob, ()))
        literals = re.split(r"[*?]|\[.*\]", glob, flags=re.S)
        fits = re.compile(fnmatch.translate(glob)).match
        return self._owners(filter(fits, self._candidates(literals)))

    def regex(self, pattern: str) -> set[int]:
        """The positions of the parameters in whose name the expression is found."""
        names = self._candidates(_required_text(pattern))
        check_finishes(pattern, names)
        return self._owners(filter(re.compile(pattern).search, names))

    def _owners(self, names: Iterable[str]) -> set[int]:
        return {position for name in names for position in self._positions[name]}

    def _candidates(self, literals: list[str]) -> list[str]:
        """Some names, among which are all that contain each of these texts."""
        self._scans += 1
        trigrams = [trigram for text in literals for trigram in _trigrams(text)]
        if self._scans <= _SCANS_PER_INDEX or not trigrams:
            return list(self._positions)
        fewest, *others = sorted((self._by_trigram.get(x, set()) for x in trigrams), key=len)
        return list(fewest.intersection(*others))

    @cached_property
    def _positions(self) -> dict[str, list[int]]:
        positions: dict[str, list[int]] = {}
        for position, info in enumerate(self._infos):
            for name in (info.name, *info.other_names):
                positions.setdefault(name, []).append(position)
        return positions

    @cached_property
    def _by_trigram(self) -> dict[str, set[str]]:
        names: dict[str, set[str]] = {}
        for name in self._positions:
            for trigram in _trigrams(name):
                names.setdefault(trigram, set()).add(name)
        return names


def _trigrams(text: str) -> set[str]:
    return {text[start : start + 3] for start in range(len(text) - 2)}


def _required_text(pattern: str) -> list[str]:
    """Texts that every match contains: the plain runs before any group, set or coded character."""
    if "|" in re.sub(r"(?<!\\)\((\?:)?[\w|.]*\)", "", pattern):  # Choices outside a plain group.
        return []
    texts = [""]
    for token, repeat in re.findall(r"(\\.|.)([*+?{]*)", pattern, flags=re.S):
        if "{" in repeat or re.fullmatch(r"[([{]|\\[0-9xuUN]", token):
            break
        if repeat or re.fullmatch(r"[.^$]|\\\w", token):
            texts.append("")
        else:
            texts[-1] += token[-1]
    return texts
