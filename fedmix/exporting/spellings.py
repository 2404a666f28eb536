"""The spellings that `names.positions` accepts, as regular expressions for RE2.

ONNX's own operator for case needs a locale, which slim containers lack. RE2 needs none.
"""

import re
import unicodedata
from collections import Counter
from collections.abc import Iterable, Sequence

from fedmix_common.data.names import key_of, tidy

_SPACES = r"\s\v\pZ"
_NUMBER = re.compile(r"(-?)([0-9]+)(?:\.([0-9]+))?")


def patterns(categories: Sequence[str], spellings: str | None) -> list[str]:
    """One for each category. `spellings` is `data.spellings`."""
    alike = Counter(map(key_of, categories))
    found = []
    for name in categories:
        exact = _spelt(tidy(name, spellings))
        forms = [exact]
        if spellings != "different" and alike[key_of(name)] == 1:  # `A` and `a` may both be one
            forms += [_loose(name), *_equal_numbers(name, spellings)]
        found.append(f"[{_SPACES}]*(?:{'|'.join(forms)})[{_SPACES}]*")
    return found


def any_of(texts: Iterable[str]) -> str:
    return "|".join(map(_escaped, texts))


def _loose(name: str) -> str:
    key = key_of(name)
    words = map(_spelt, re.split(r"(?<=\w) (?=\w)", key))
    folded = f"[{_SPACES}_-]+".join(words).replace(_escaped("'"), "['\u2019]")
    stop = r"\.?" if re.search(r"\w$", key) else ""
    return f"(?i:{folded}{stop}|{_spelt(name)})"


def _equal_numbers(name: str, spellings: str | None) -> list[str]:
    if not (number := _NUMBER.fullmatch(tidy(name, spellings))):
        return []
    sign, whole, fraction = number.groups("")
    if spellings != "same":
        return [] if fraction else [f"{sign}0*{whole}(?:[.,]0+)?"]
    digits = f"{whole.lstrip('0')}[.,]{fraction}0*" if fraction else f"{whole}(?:[.,]0*)?"
    return [("[-\u2212]" if sign else r"\+?") + f"0*{digits}"]


def _spelt(text: str) -> str:
    """With any spaces for a space, and accents as one character or two."""
    return "".join(
        f"[{_SPACES}]+" if character == " " else _composed_or_not(character) for character in text
    )


def _composed_or_not(character: str) -> str:
    parts = unicodedata.normalize("NFD", character)
    return _escaped(character) if parts == character else f"(?:{any_of([character, parts])})"


def _escaped(text: str) -> str:
    return "".join(each if each.isalnum() else f"\\x{{{ord(each):x}}}" for each in text)
