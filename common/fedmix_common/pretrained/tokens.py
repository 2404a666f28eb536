"""Texts as a backbone's tokens."""

from collections.abc import Sequence

import numpy as np
from tokenizers import Tokenizer

from fedmix_common.data.backbone import PADDING, Backbone
from fedmix_common.errors import InputError
from fedmix_common.pretrained.store import folder_of

_TEXTS_A_CALL = 1024
_CHARACTERS_A_TOKEN = 32  # far above the usual, so that a whole book is not split for nothing


def tokenizer_of(backbone: Backbone) -> Tokenizer:
    file = folder_of(backbone.digest) / "tokenizer.json"
    try:
        tokenizer = Tokenizer.from_file(str(file))
    except Exception as error:  # it raises no narrower kind
        raise InputError(f"Cannot read the tokeniser of {backbone.name}: {error}.") from None
    tokenizer.no_padding()
    tokenizer.enable_truncation(backbone.tokens)
    return tokenizer


def tokenise(backbone: Backbone, texts: Sequence[str], out: np.ndarray) -> int:
    """Fill a row of `out` for each text. Returns how many texts were cut."""
    tokenizer, most, cut = tokenizer_of(backbone), backbone.tokens * _CHARACTERS_A_TOKEN, 0
    out[:] = PADDING
    for start in range(0, len(texts), _TEXTS_A_CALL):
        some = texts[start : start + _TEXTS_A_CALL]
        for index, encoded in enumerate(tokenizer.encode_batch([text[:most] for text in some])):
            out[start + index, : len(encoded)] = encoded.ids
            cut += bool(encoded.overflowing) or len(some[index]) > most
    return cut
