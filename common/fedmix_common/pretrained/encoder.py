"""A backbone as a network from images or tokens to features."""

import math
import threading
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn import functional

from fedmix_common.data.backbone import PADDING, Backbone
from fedmix_common.errors import InputError
from fedmix_common.pretrained.families import Family, read_config
from fedmix_common.pretrained.store import folder_of

_LOADING = threading.RLock()  # `transformers` patches torch for the whole process as it loads


class Encoder(nn.Module):
    """Each record's features have a mean square of 1, so that one rate suits any backbone."""

    def __init__(self, network: Any, family: Family) -> None:
        super().__init__()
        self.network, self.family = network, family
        self.eval()

    def train(self, mode: bool = True) -> "Encoder":
        """Always as in evaluation: a skewed site's batches would bend BatchNorm's statistics."""
        return super().train(False)

    def forward(self, x: Tensor) -> Tensor:
        pooled = self._of_images(x) if self.family.takes == "images" else self._of_tokens(x)
        return functional.normalize(pooled.float()) * math.sqrt(pooled.shape[1])

    def _of_images(self, x: Tensor) -> Tensor:
        output = self.network(pixel_values=x)
        if self.family.pooling == "own":
            pooled: Tensor = output.pooler_output.flatten(1)
            return pooled
        states = output.last_hidden_state.float()
        return torch.cat([states[:, 0], states[:, 1:].mean(1)], dim=1)

    def _of_tokens(self, tokens: Tensor) -> Tensor:
        # An empty text may have no token at all, and attention needs one.
        is_first = torch.arange(tokens.shape[1], device=tokens.device) == 0
        is_seen = (tokens != PADDING) | is_first
        if torch.compiler.is_exporting():
            return self._mean_state(tokens, is_seen)
        # Texts of like length go together, so that little is spent on padding.
        lengths, order = is_seen.sum(1).cpu().sort(descending=True, stable=True)
        parts, start = [], 0
        while start < len(order):
            longest = int(lengths[start])
            end = int((lengths > longest // 2).sum()) if tokens.is_cpu else len(order)
            rows, start = order[start:end], end
            parts.append(self._mean_state(tokens[rows, :longest], is_seen[rows, :longest]))
        return torch.cat(parts)[order.argsort()]

    def _mean_state(self, tokens: Tensor, is_seen: Tensor) -> Tensor:
        """Of the last layer and the middle one, which has kept more of the wording."""
        states = self.network(
            input_ids=tokens.clamp(min=0), attention_mask=is_seen.long(), output_hidden_states=True
        ).hidden_states
        layers = states[-1], states[len(states) // 2]
        sums = [(layer.float() * is_seen[..., None]).sum(1) for layer in layers]
        return torch.cat([functional.normalize(each) for each in sums], dim=1)


def encoder_of(backbone: Backbone) -> Encoder:
    return load_encoder(folder_of(backbone.digest), backbone.name)


def load_encoder(folder: Path, name: str) -> Encoder:
    with loading(name):
        import transformers

        family, config = read_config(folder)
        model_class = getattr(transformers, family.model_class)
        options = {"add_pooling_layer": False} if family.has_fresh_pooler else {}
        with torch.device("meta"):
            weights = model_class(config, **options).num_parameters()
        if weights > sum(file.stat().st_size for file in folder.glob("*.safetensors")):
            raise InputError("its weights are not there as safetensors, the only format read")
        network, report = model_class.from_pretrained(
            folder,
            config=config,
            dtype=torch.float32,
            local_files_only=True,
            use_safetensors=True,
            output_loading_info=True,
            **options,
        )
        if missing := [key for key in report["missing_keys"] if "mask_token" not in key]:
            raise InputError(f"its weights lack {min(missing)}")
    return Encoder(network, family)


@contextmanager
def loading(name: str) -> Iterator[None]:
    """Use `transformers` quietly, and turn whatever it raises into one line."""
    with _LOADING:
        from transformers.utils import logging

        verbosity, had_bars = logging.get_verbosity(), logging.is_progress_bar_enabled()
        logging.set_verbosity_error()
        logging.disable_progress_bar()
        try:
            yield
        except Exception as error:  # a damaged file can raise anything
            reason = str(error).strip().partition("\n")[0][:700].rstrip(".")
            raise InputError(f"Cannot use the pretrained model {name}: {reason}.") from error
        finally:
            logging.set_verbosity(verbosity)
            if had_bars:
                logging.enable_progress_bar()
