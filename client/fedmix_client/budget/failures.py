"""A failure can depend on a record, and no noise would hide it."""

import logging
from collections.abc import Callable, Iterator
from contextlib import contextmanager

import numpy as np

from fedmix_client.engines.replica import Interrupted
from fedmix_common.data.backbone import PADDING, Backbone
from fedmix_common.errors import MembershipError
from fedmix_common.pretrained.features import Hardware, fill_features, token_batches

log = logging.getLogger("fedmix")


def try_any_text(backbone: Backbone, hardware: Hardware) -> None:
    """Before tuning: fail now, whatever the records, if the longest text or last token would."""
    from fedmix_common.pretrained.tokens import tokenizer_of

    tokens = np.full((2, backbone.tokens), max(tokenizer_of(backbone).get_vocab().values()))
    tokens[1, 1:] = PADDING
    features = np.zeros((len(tokens), backbone.width), np.float32)
    fill_features(features, token_batches(tokens, hardware), backbone, hardware)


@contextmanager
def telling_nothing(is_withdrawn: Callable[[], bool]) -> Iterator[None]:
    """Every failure has the same words, and stops the site, so it cannot be probed for again."""
    try:
        yield
    except MembershipError:
        raise
    except Exception as error:
        if isinstance(error, Interrupted) and is_withdrawn():
            raise
        log.error("A task failed: %s: %s", type(error).__name__, error)
        log.debug("The failure's origin:", exc_info=error)
        raise MembershipError(
            "A task failed at this site, and its own log says why. Under a privacy budget it "
            "stops, since failures can tell of records."
        ) from error
