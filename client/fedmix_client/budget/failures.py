"""A failure can depend on a record, and no noise would hide it."""

import logging
from collections.abc import Callable, Iterator
from contextlib import contextmanager

from fedmix_client.engines.replica import Interrupted
from fedmix_common.errors import MembershipError

log = logging.getLogger("fedmix")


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
