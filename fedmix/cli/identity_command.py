"""`fedmix identity`."""

import unicodedata
from typing import Annotated

from typer import Option

from fedmix_common.errors import InputError


def identity(
    name: Annotated[str | None, Option(help="This site's name in the run.")] = None,
    accept: Annotated[
        str | None, Option(metavar="LINE", help="Accept another site's new identity instead.")
    ] = None,
) -> None:
    """Print this site's line for the other sites' --peers files."""
    from fedmix_client.site.peers import accept_peer, own_identity, peer_line

    if accept and not name:
        print(f"This machine's sites now know {accept_peer(accept)} by that identity.")
    elif name and not accept:
        name = unicodedata.normalize("NFC", name)
        print(peer_line(name, own_identity(name).public))
    else:
        raise InputError(
            "Give either --name, with this site's name or the one on its invite, or --accept, "
            "with another site's line."
        )
