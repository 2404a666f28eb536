"""The last line of a run."""

from typing import TYPE_CHECKING

if TYPE_CHECKING:
    from fedmix.planning import RunResult


def print_result(result: "RunResult") -> None:
    from fedmix import wording
    from fedmix_server.progress.status_file import read_status
    from fedmix_server.storage.run_folder import REPORT_FILE, RunFolder

    status = read_status(result.folder)
    saved = "model and report are" if (result.folder / REPORT_FILE).exists() else "model is"
    score = f" with {wording.score_of(status)}" if status.score else ""
    finished = f"Finished {status.round} rounds{score}."
    if status.best_round:
        finished += f" The model is that of round {status.best_round}, the best in validation."
    last = result.metrics[-1]
    own = " Clients' own models score {} on their own held-out records."
    if last.personal_accuracy is not None:
        finished += own.format(f"{last.personal_accuracy:.1%}")
    if last.personal_r2 is not None:
        finished += own.format(wording.figure("r2", last.personal_r2))
    experiment = RunFolder(result.folder).experiment()
    if epsilon := experiment.privacy.epsilon:
        budget = f"epsilon {epsilon:g}, at delta {experiment.privacy.delta:g}"
        finished += (
            f" Each site spent at most {budget}, and its counts and scores have noise."
            if experiment.is_sites_run
            else f" Each client trained as a site would under {budget}."
        )
    print(finished, *wording.caveats_of(status), f"The {saved} in {result.folder}.")
