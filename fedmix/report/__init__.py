"""Self-contained HTML pages about one run, or comparing several."""

import logging
from collections.abc import Sequence
from pathlib import Path

from fedmix_common.errors import InputError
from fedmix_common.storage import write_atomically
from fedmix_server.storage.header import INFO_FILE
from fedmix_server.storage.run_folder import REPORT_FILE, RunFolder

log = logging.getLogger("fedmix")


def write_report(folder: RunFolder, out: Path | None = None) -> Path:
    from fedmix.report.run_page import run_page  # matplotlib is slow to import

    out = out or folder.path / REPORT_FILE
    write_atomically(out, run_page(folder))
    return out


def try_report(folder: RunFolder) -> None:
    """At the end of a run, whose results matter more than their picture."""
    try:
        write_report(folder)
    except Exception as error:
        log.warning(
            "The results are saved, but the report was not written: %s "
            "`fedmix report` on the run folder tries again.",
            f"{error}".rstrip(".") + ".",
        )
        log.debug("The report failed here:", exc_info=True)


def report_on(paths: Sequence[Path], out: Path | None = None) -> Path:
    """Write one run's report, or compare the runs in and under `paths`. Returns the page."""
    if out and out.is_dir():
        raise InputError(f"{out} is a folder. --out takes the name of a file, such as a.html.")
    runs = list({run.resolve(): run for path in paths for run in _runs_in(path)}.values())
    if runs == [paths[0]]:
        return write_report(RunFolder(runs[0]), out)
    from fedmix.report.comparison_page import comparison_page

    out = out or (paths[0] / REPORT_FILE if len(paths) == 1 else Path("comparison.html"))
    write_atomically(out, comparison_page([RunFolder(run) for run in runs]))
    return out


def _runs_in(path: Path) -> list[Path]:
    if (path / INFO_FILE).exists():
        return [path]
    found = sorted(file.parent for file in path.rglob(INFO_FILE))
    # A hidden folder is a sweep's copy of a run that is being replaced.
    runs = [run for run in found if not any(p.startswith(".") for p in run.relative_to(path).parts)]
    if not runs:
        raise InputError(f"{path} is not a run folder, and there is none under it.")
    return runs
