"""Whether a column holds free text, as opposed to categories, names or addresses."""

import re
import statistics
from collections.abc import Sequence

import pyarrow as pa

from fedmix_common.data.description import MAX_NAME_LENGTH
from fedmix_common.data.files.columns import names_identifier, too_varied, words_of
from fedmix_common.data.files.raw_table import RawTable
from fedmix_common.data.names import by_key, key_of

_FEWEST_WORDS = 4
_OF_A_PERSON_OR_PLACE = re.compile(r"name\b|\b(names|address(es)?|addr|street|postcode|zip)\b")
# Chinese, Japanese and Thai have no spaces, and about two characters to a word.
_UNSPACED = "\u0e00-\u0e7f\u3040-\u30ff\u3400-\u9fff"
_WORD = re.compile(rf"[{_UNSPACED}]{{1,2}}|[^\s{_UNSPACED}]+")
_SHORT = 12  # words; no address is longer


def holds_text(tables: Sequence[RawTable], key: str) -> bool:
    data, name = tables[0].data, tables[0].names[key]
    is_declared = key in map(key_of, data.text or ())
    if is_declared and not names_identifier(name):
        return True
    is_personal = names_identifier(name) or _OF_A_PERSON_OR_PLACE.search(words_of(name))
    if key in by_key(data.categories) or (is_personal and not is_declared):
        return False
    samples = [table.sample(key) for table in tables]
    cells = [cell for some in samples for cell in some[:: len(some) // 200 + 1].to_pylist()]
    if not (cells and _read_as_prose(cells)):
        return False
    column = pa.chunked_array([part for table in tables for part in table.texts(key).chunks])
    values = column.drop_null().unique()
    is_long = max(map(len, cells)) > MAX_NAME_LENGTH
    return is_declared or is_long or too_varied(len(values), len(column) - column.null_count)


def _read_as_prose(cells: list[str]) -> bool:
    """Names are short and capitalised. Addresses are short, and nearly all hold a number."""
    texts = [_WORD.findall(cell[:2000]) for cell in cells]
    length = statistics.median(map(len, texts))
    if length < _FEWEST_WORDS or length > _SHORT:
        words = [word for text in texts for word in text]
        return length > _SHORT and 2 * sum(word[0].isalpha() for word in words) > len(words)
    later = [word for text in texts for word in text[1:]]
    plain = sum(word[0].isalpha() and not word[0].isupper() for word in later)
    numbered = sum(any(map(str.isdigit, cell)) for cell in cells)
    return plain > 0.6 * len(later) and numbered < 0.8 * len(cells)
