"""The last line of a run."""

from typing import TYPE_CHECKING

if TYPE_CHECKING:
    from fedmix.planning import RunResult


def print_result(result: "RunResult") -> None:
    from fedmix import wording
    from fedmix_server.progress.status_file import read_status
    from fedmix_server.storage.run_folder import REPORT_FILE

    status = read_status(result.folder)
    saved = "model and report are" if (result.folder / REPORT_FILE).exists() else "model is"
    score = "" if result.accuracy is None else f" with {wording.score_of(status)}"
    finished = f"Finished {status.round} rounds{score}."
    if (personal := result.metrics[-1].personal_accuracy) is not None:
        finished += f" Clients' own models score {personal:.1%} on their own held-out records."
    print(finished, *wording.caveats_of(status), f"The {saved} in {result.folder}.")
