"""Tiny pretrained models, built from configurations, and data that they can tell apart."""

import csv

import numpy as np
import torch
from PIL import Image

TOPICS = {
    "card": "card lost stolen pin blocked",
    "loan": "loan rate borrow interest repay",
    "cash": "cash machine withdraw notes coins",
}
FILLER = "please help me with my the is today".split()  # noqa: SIM905
COLOURS = {"red": (200, 40, 40), "green": (40, 200, 40), "blue": (40, 40, 200)}
SMALL = {"hidden_size": 32, "num_hidden_layers": 1, "num_attention_heads": 2}


def text_model(folder, kind="bert", **options):
    import transformers

    words = ["[PAD]", "[UNK]", "[CLS]", "[SEP]", "[MASK]", *FILLER]
    words += " ".join(TOPICS.values()).split()
    vocabulary = {word: index for index, word in enumerate(words)}
    transformers.BertTokenizer(vocab=vocabulary, model_max_length=24).save_pretrained(folder)
    options = options or SMALL | {"intermediate_size": 32, "max_position_embeddings": 24}
    return _saved(folder, kind, vocab_size=len(words), **options)


def image_model(folder, kind="vit", **options):
    import transformers

    transformers.BitImageProcessor(
        size={"shortest_edge": 20},
        crop_size={"height": 16, "width": 16},
        image_mean=[0.4, 0.5, 0.6],
        image_std=[0.2, 0.3, 0.4],
    ).save_pretrained(folder)
    options = options or SMALL | {"intermediate_size": 32, "image_size": 16, "patch_size": 8}
    return _saved(folder, kind, **options)


def _saved(folder, kind, **options):
    import transformers

    with torch.random.fork_rng():
        torch.manual_seed(0)
        config = transformers.AutoConfig.for_model(kind, **options)
        transformers.AutoModel.from_config(config).save_pretrained(folder)
    return folder


def messages(topics, count, seed=0):
    """Pairs of a text and its topic."""
    rng = np.random.default_rng(seed)
    return [
        (" ".join([*rng.choice(FILLER, 2), *rng.choice(TOPICS[topic].split(), 4)]), topic)
        for topic in rng.choice(list(topics), count)
    ]


def write_rows(path, header, rows):
    with path.open("w", newline="", encoding="utf-8") as file:
        csv.writer(file).writerows([header, *rows])
    return path


def write_messages(path, topics=TOPICS, count=90, seed=0):
    return write_rows(path, ["text", "topic"], messages(topics, count, seed))


def write_photos(folder, colours=COLOURS, count=30, seed=0, size=(96, 72)):
    rng = np.random.default_rng(seed)
    for colour in colours:
        (folder / colour).mkdir(parents=True)
        for number in range(count):
            blocks = rng.normal(COLOURS[colour], 30, (6, 8, 3)).clip(0, 255).astype(np.uint8)
            Image.fromarray(blocks).resize(size).save(folder / colour / f"{number}.png")
    return folder
