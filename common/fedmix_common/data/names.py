"""Classes, categories and columns are matched by name, however people spell them."""

import re
import unicodedata
from collections import defaultdict
from collections.abc import Iterable, Mapping, Sequence
from typing import TypeVar

import numpy as np
from numpy.typing import NDArray

_Value = TypeVar("_Value")
_STOP = re.compile(r"\w\.$")
_NUMBER = re.compile(r"([-+\u2212]?)(?=[.,]?\d)(\d*)(?:[.,](\d*))?")
_WHOLE_NUMBER = re.compile(r"(-?)0*(\d+)(?:[.,]0+)?")


def tidy(name: object, spellings: str | None = None) -> str:
    """One spelling for accents, spaces and whole numbers. `spellings` is `data.spellings`."""
    text = " ".join(unicodedata.normalize("NFC", str(name)).split())
    if spellings == "same" and (number := _NUMBER.fullmatch(text)):
        sign, whole, fraction = number.groups("")
        digits = f"{whole.lstrip('0') or 0}.{fraction}".rstrip("0").rstrip(".")
        return digits if sign in ("", "+") or digits == "0" else f"-{digits}"
    number = None if spellings else _WHOLE_NUMBER.fullmatch(text)
    return number[1] + number[2] if number else text


def equal_numbers(names: Iterable[str]) -> list[str]:
    """The names that spell the same number as another."""
    forms = defaultdict(list)
    for name in names:
        forms[tidy(name, "same")].append(name)
    return [name for equal in forms.values() if len(equal) > 1 for name in equal]


def key_of(name: object) -> str:
    """Equal for names that differ only in case, spacing, width or a closing full stop."""
    text = tidy(unicodedata.normalize("NFKC", str(name))).casefold().replace("\u2019", "'")
    return re.sub(r"(?<=\w)[ _-]+(?=\w)", " ", text[:-1] if _STOP.search(text) else text)


def by_key(values: Mapping[str, _Value] | None) -> dict[str, _Value]:
    return {key_of(name): value for name, value in (values or {}).items()}


def natural_order(name: str) -> list[str | int]:
    """Sorts `class2` before `class10`."""
    parts = re.split(r"(\d{1,18})", key_of(name))
    return [int(part) if index % 2 else part for index, part in enumerate(parts)]


def distinct(names: Iterable[object], spellings: str | None = None) -> tuple[str, ...]:
    """One spelling of each name, in an order that does not depend on the input's."""
    alike = defaultdict(set)
    for name in names:
        form = tidy(name, spellings)
        alike[form if spellings == "different" else key_of(form)].add(form)
    # `Y` and `y` are one answer, but `A`, `a`, `B`, `b`, `C`, `c` are an alphabet.
    alphabet = sum(len(key) == 1 and len(forms) > 1 for key, forms in alike.items()) >= 3
    kept = [
        form
        for key, forms in alike.items()
        for form in (forms if alphabet and len(key) == 1 else [_plainest(forms)])
    ]
    return tuple(sorted(kept, key=lambda name: (natural_order(name), name)))


def _plainest(spellings: set[str]) -> str:
    """The shortest, in ASCII and then in lower case if there is a choice."""
    return max(spellings, key=lambda name: (-len(name), name.isascii(), name))


def positions(
    names: Iterable[object], known: Sequence[str], spellings: str | None = None
) -> NDArray[np.int64]:
    """Where each name is in `known`, or -1."""
    if spellings:
        names, known = ([tidy(name, spellings) for name in some] for some in (names, known))
    exact = {name: index for index, name in enumerate(known)}
    loose = {} if spellings == "different" else by_key(exact)
    return np.array(
        [exact.get(str(name), loose.get(key_of(name), -1)) for name in names], dtype=np.int64
    )


def absent(names: Sequence[str], known: Sequence[str], spellings: str | None = None) -> list[str]:
    places = positions(names, known, spellings)
    return [name for name, place in zip(names, places, strict=True) if place < 0]


def listed(names: Iterable[str], most: int = 8) -> str:
    """Names for a message. `repr` keeps a stranger's control characters off the terminal."""
    shown = [repr(name[:60]) for name in names]
    rest = f" and {len(shown) - most} more" if len(shown) > most else ""
    return ", ".join(shown[:most]) + rest
