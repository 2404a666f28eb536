"""The `fedmix` command. Each command imports what it needs itself, so that help is quick."""

import gc
import os
import signal
import sys
import traceback
from typing import Annotated, NoReturn

import typer

from fedmix.cli import (
    container_commands,
    data_commands,
    export_command,
    federation_commands,
    identity_command,
    report_commands,
    sweep_command,
    trust_commands,
)
from fedmix.cli.hints import HintingCommand
from fedmix_common.allocator import keep_freed_memory
from fedmix_common.errors import FedmixError
from fedmix_common.systems import require_unix

_ON_ANY_SYSTEM = ("client", "identity", "inspect", "evaluate", "predict", "export")

app = typer.Typer(add_completion=False, no_args_is_help=True, pretty_exceptions_enable=False)
for command in (
    federation_commands.run,
    federation_commands.server,
    federation_commands.client,
    report_commands.status,
    report_commands.report,
    trust_commands.invite,
    identity_command.identity,
    trust_commands.health,
    container_commands.up,
    container_commands.down,
    sweep_command.sweep,
    data_commands.inspect,
    data_commands.evaluate,
    data_commands.predict,
    export_command.export,
):
    app.command(cls=HintingCommand)(command)


def _print_version(wanted: bool) -> None:
    if wanted:
        from importlib.metadata import version

        print("fedmix", version("fedmix"))
        raise typer.Exit


@app.callback()
def _options(
    context: typer.Context,
    debug: Annotated[bool, typer.Option("--debug", help="Show tracebacks.")] = False,
    version: Annotated[
        bool, typer.Option("--version", help="Show the version.", callback=_print_version)
    ] = False,
) -> None:
    """Federated learning over gRPC, with FedMix for skewed clients."""
    if debug:
        os.environ["FEDMIX_DEBUG"] = "1"  # workers that we start inherit it
    if context.invoked_subcommand not in _ON_ANY_SYSTEM:
        require_unix(f"`fedmix {context.invoked_subcommand}`")


def main() -> None:
    os.environ.setdefault("GRPC_VERBOSITY", "NONE")
    os.environ.setdefault("GRPC_ENABLE_FORK_SUPPORT", "0")
    keep_freed_memory()
    gc.set_threshold(100_000)  # importing torch makes a million objects, and none is garbage
    signal.signal(signal.SIGTERM, signal.default_int_handler)
    try:
        app(prog_name="fedmix")
    except SystemExit as done:
        _leave(int(done.code or 0))
    except Exception as error:
        if os.environ.get("FEDMIX_DEBUG"):
            traceback.print_exc()
        if isinstance(error, FedmixError):
            print(f"error: {error}", file=sys.stderr)
            _leave(error.exit_code)
        hint = "Run `fedmix --debug ...` to see where."
        print(f"error: {type(error).__name__}: {error}\n{hint}", file=sys.stderr)
        _leave(FedmixError.exit_code)


def _leave(code: int) -> NoReturn:
    """Exit at once if a thread is still importing, reading or training, since none is needed."""
    import threading

    if any(not thread.daemon for thread in threading.enumerate()[1:]):
        sys.stdout.flush()
        sys.stderr.flush()
        os._exit(code)
    sys.exit(code)
