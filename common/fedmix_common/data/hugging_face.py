"""What Hugging Face's writers keep in a Parquet file's metadata."""

import json


def class_names_in(metadata: dict[bytes, bytes] | None) -> dict[str, list[str]]:
    """The names behind each column of class indices."""
    try:
        features = json.loads((metadata or {})[b"huggingface"])["info"]["features"]
        return {name: feature["names"] for name, feature in features.items() if "names" in feature}
    except (KeyError, TypeError, ValueError, AttributeError):
        return {}
