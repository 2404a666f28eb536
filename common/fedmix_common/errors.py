"""Failures that a user can act on. Each kind has its own exit code."""


class FedmixError(Exception):
    """The message says what is wrong and what to do."""

    exit_code = 1


class InputError(FedmixError):
    """An experiment, an option or a data file cannot be used."""

    exit_code = 2


class ConflictError(FedmixError):
    """The port or the run folder is taken, or the folder holds another experiment."""

    exit_code = 3


class RefusedError(FedmixError):
    """One side does not trust the other: a token, a certificate or a site's privacy rules."""

    exit_code = 4


class MembershipError(RefusedError):
    """A site will not join these sums. The words quote none of its data, so they may be sent."""


class WorkerError(FedmixError):
    """A task failed on every worker that could run it."""

    exit_code = 5


class DivergedError(FedmixError):
    """Training diverged or collapsed."""

    exit_code = 6


class StorageError(FedmixError):
    """Stored state cannot be written or read back."""

    exit_code = 7


class UnreachableError(FedmixError):
    """The coordinator, the hub or a cluster did not answer in time."""

    exit_code = 8


def error_for(exit_code: int, message: str) -> FedmixError:
    """Rebuild an error that happened in another process."""
    kinds = {kind.exit_code: kind for kind in FedmixError.__subclasses__()}
    return kinds.get(exit_code, FedmixError)(message)
