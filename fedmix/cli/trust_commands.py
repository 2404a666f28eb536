"""`fedmix invite` and `health`."""

from pathlib import Path
from typing import Annotated

from typer import Argument, Option

from fedmix.cli import options
from fedmix_common.errors import InputError


def invite(
    folder: Annotated[Path, Argument(metavar="DIR", help="The run folder, or its secrets folder.")],
    name: Annotated[str, Argument(help="The site's name.")],
    revoke: Annotated[bool, Option("--revoke", help="End the site's invite.")] = False,
    secrets: options.SecretsFolder = None,
) -> None:
    """Give one site an invite of its own, or revoke it."""
    import shlex

    from fedmix_server.trust.location import secrets_folder
    from fedmix_server.trust.secrets import Secrets

    keys = Secrets(folder)
    if not keys.probe_invite.exists():
        keys = Secrets(secrets_folder(folder, secrets))
    if revoke:
        keys.revoke(name)
        print(f"The invite of {name} has ended.")
        return
    had_common = keys.common_invite.exists()
    path = keys.issue(name)
    print(f"Send {path} to the site, privately. There, run:")
    print(f"  fedmix client --invite {shlex.quote(path.name)} --data PATH")
    if had_common:
        print("The common invite has ended, so every site now needs one of its own.")


def health(
    invite: Annotated[Path | None, Option(metavar="FILE", help="Any valid invite.")] = None,
    secrets: Annotated[
        Path | None, Option(metavar="DIR", help="The secrets folder, on the coordinator's machine.")
    ] = None,
    server: options.Server = None,
) -> None:
    """Exit 0 if the coordinator is serving."""
    from fedmix.event_loop import run_to_end
    from fedmix.health import check_health
    from fedmix_common.wire.invite import Invite
    from fedmix_server.trust.secrets import Secrets

    if not (path := Secrets(secrets).probe_invite if secrets else invite):
        raise InputError("Give --invite FILE or --secrets DIR.")
    run_to_end(check_health(Invite.read(path), server))
    print("serving")
