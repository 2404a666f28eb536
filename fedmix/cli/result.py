"""The last line of a run."""

from typing import TYPE_CHECKING

if TYPE_CHECKING:
    from fedmix.planning import RunResult


def print_result(result: "RunResult") -> None:
    from fedmix_server.storage.run_folder import REPORT_FILE

    last = result.metrics[-1]
    saved = "model and report are" if (result.folder / REPORT_FILE).exists() else "model is"
    accuracy = "" if last.accuracy is None else f" with accuracy {last.accuracy:.1%}"
    print(f"Finished {last.round} rounds{accuracy}. The {saved} in {result.folder}.")
