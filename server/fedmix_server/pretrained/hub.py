"""From a model's name to a folder with its files."""

import logging
import os
from pathlib import Path

from fedmix_common.errors import InputError, UnreachableError

log = logging.getLogger("fedmix")
_WANTED = ["*.json", "*.txt", "*.model", "model.safetensors", "model-*.safetensors"]


def locate(source: str, without_hub: str) -> tuple[Path, str | None]:
    """The folder and the hub's commit, for `FOLDER`, `REPO` or `REPO@REVISION`."""
    if Path(source).is_absolute():
        if not Path(source).is_dir():
            raise InputError(f"model.name names {source}, which is no folder.")
        return Path(source), None
    os.environ.setdefault("HF_HUB_DISABLE_TELEMETRY", "1")  # the library reads it on import
    from huggingface_hub import errors, snapshot_download
    from huggingface_hub.utils.tqdm import disable_progress_bars

    repository, _, revision = source.partition("@")
    log.info("Getting %s from the Hugging Face hub.", source)
    try:
        with disable_progress_bars():  # they would draw over the live view
            folder = snapshot_download(
                repository, revision=revision or None, allow_patterns=_WANTED, ignore_patterns="*/*"
            )
    except errors.GatedRepoError:
        raise InputError(
            f"{repository} is gated. Accept its terms on the hub, and set HF_TOKEN."
        ) from None
    except (errors.RepositoryNotFoundError, errors.RevisionNotFoundError, errors.HFValidationError):
        raise InputError(
            f"The Hugging Face hub has no model {source}. Check its name, set HF_TOKEN if it is "
            "private, or name a folder as hf:./FOLDER."
        ) from None
    except Exception as error:  # the HTTP library's own errors come through
        raise UnreachableError(
            f"Cannot get {source} from the Hugging Face hub ({type(error).__name__}). Only the "
            "coordinator needs it. Without a network, copy the model's files here and --set "
            f"model.name=hf:./FOLDER, or {without_hub}."
        ) from error
    return Path(folder), Path(folder).name
