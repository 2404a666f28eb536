"""Which columns are free text, and which still identify."""

import numpy as np
import pytest

from fedmix_common.data.files.raw_dataset import Request
from fedmix_common.data.files.sources import read_dataset
from fedmix_common.errors import InputError
from support.backbones import messages, write_rows
from support.own_data import on_one_machine, sites_experiment

COUNT = 60
TEXTS = [text for text, _ in messages(["card", "loan"], COUNT)]
LABELS = ["a", "b"] * (COUNT // 2)
WORDS = ["".join(each) for each in np.random.default_rng(0).choice(list("aeilmnor"), (COUNT, 7))]


def read(tmp_path, columns, **data):
    path = write_rows(tmp_path / "table.csv", columns, zip(*columns.values(), strict=True))
    keys = sites_experiment({"data": data}).data
    dataset = read_dataset(path, Request.of(keys))
    return dataset.label_column, dataset.inputs.kinds(keys)


@pytest.mark.parametrize(
    "cells",
    [
        TEXTS,
        [
            f'I paid {n}.50, and "{word}" never\ncame; why is that?'
            for n, word in enumerate(WORDS[:30])
        ]
        + TEXTS[:30],
        [f"我的银行卡丢了请帮我处理{chr(0x4E00 + n)}" for n in range(COUNT)],
        [f"Meine Karte ist seit gestern leider {word} und nicht zu finden" for word in WORDS],
        [(text + " ").upper() * 3 for text in TEXTS],
        [TEXTS[n % 3] * 20 for n in range(COUNT)],
        TEXTS[:40] + [""] * 20,
    ],
    ids=["plain", "punctuated", "Chinese", "German", "capitals", "long and repeated", "gaps"],
)
def test_sentences_are_text(tmp_path, cells):
    assert read(tmp_path, {"note": cells, "label": LABELS}) == ("label", {"note": "text"})


@pytest.mark.parametrize(
    ("header", "cells"),
    [
        ("who", [f"Ann {word.title()}" for word in WORDS]),
        ("who", [f"Maria de la {word.title()} Ortiz" for word in WORDS]),
        ("next of kin name", [f"maria de la {word} ortiz" for word in WORDS]),
        (
            "where",
            [f"{n} {word.title()} Street, Old Town, AB1 2CD" for n, word in enumerate(WORDS)],
        ),
        ("where", [f"{n} rue de la {word} paris" for n, word in enumerate(WORDS)]),
        ("shipping_address", [f"the old mill by {word} lane" for word in WORDS]),
        ("contact", [f"{word}@example.org" for word in WORDS]),
    ],
)
def test_names_and_addresses_are_refused(tmp_path, header, cells):
    with pytest.raises(InputError, match=f"identifiers.*'{header}'"):
        read(tmp_path, {header: cells, "note": TEXTS, "label": LABELS})


def test_short_texts_can_be_declared_but_names_cannot(tmp_path):
    assert read(tmp_path, {"query": WORDS, "label": LABELS}, text=["query"])[1] == {"query": "text"}
    assert read(tmp_path, {"email": TEXTS, "label": LABELS}, text=["email"])[1] == {"email": "text"}
    with pytest.raises(InputError, match="identifiers"):
        read(tmp_path, {"surname": WORDS, "label": LABELS}, text=["surname"])
    with pytest.raises(InputError, match=r"no column 'nose' for data\.text"):
        read(tmp_path, {"note": TEXTS, "label": LABELS}, text=["nose"])


def test_a_few_phrases_stay_categories(tmp_path):
    cells = [TEXTS[n % 3] for n in range(COUNT)]
    assert read(tmp_path, {"reason": cells, "label": LABELS})[1] == {"reason": "category"}


def test_the_only_other_column_is_the_label(tmp_path):
    assert read(tmp_path, {"text": TEXTS, "intent": LABELS})[0] == "intent"
    assert read(tmp_path, {"stars": [1, 5] * 30, "review": TEXTS})[0] == "stars"


def test_a_model_that_cannot_read_text_says_so(tmp_path):
    path = write_rows(tmp_path / "a.csv", ["note", "label"], zip(TEXTS, LABELS, strict=True))
    with pytest.raises(InputError, match=r"'note' holds free text.*data\.ignore"):
        on_one_machine(path, {"model.name": "mlp"})
