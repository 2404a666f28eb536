"""Texts as a backbone's tokens."""

from collections.abc import Sequence
from functools import partial

import numpy as np
from tokenizers import Encoding, Tokenizer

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


def tokenise(
    backbone: Backbone, texts: Sequence[str], out: np.ndarray, *, blanks_failures: bool = False
) -> int:
    """Fill a row of `out` for each text. Returns how many texts were cut."""
    tokenizer, most, cut = tokenizer_of(backbone), backbone.tokens * _CHARACTERS_A_TOKEN, 0
    out[:] = PADDING
    for start in range(0, len(texts), _TEXTS_A_CALL):
        some = texts[start : start + _TEXTS_A_CALL]
        starts = [text[:most] for text in some]
        encode = partial(_encode_or_blank, tokenizer) if blanks_failures else tokenizer.encode_batch
        for index, encoded in enumerate(encode(starts)):
            out[start + index, : len(encoded)] = encoded.ids
            cut += bool(encoded.overflowing) or len(some[index]) > most
    return cut


def _encode_or_blank(tokenizer: Tokenizer, texts: list[str]) -> list[Encoding]:
    blank = tokenizer.encode("")  # first, so that it fails whatever the texts are, or not at all
    try:
        return list(tokenizer.encode_batch(texts))
    except Exception:  # it raises no narrower kind
        if len(texts) == 1:
            return [blank]
        return [_encode_or_blank(tokenizer, [text])[0] for text in texts]
