"""`forearm report`: rebuilding a finished run's report."""

import logging
from pathlib import Path

from forearm.reporting.html import has_transcripts, write_report
from forearm.runs.directory import RunDirectory

logger = logging.getLogger(__name__)


def rebuild_report(run_directory: Path, *, show_text: bool) -> Path:
    run = RunDirectory(run_directory)
    show_text = run.read_config().show_text or show_text
    report_file = run.path / "report.html"
    if not (run.private_directory / "model.jsonl").exists() and has_transcripts(report_file):
        logger.warning(
            "%s is unchanged, because it is the only copy of the transcripts: private/ is missing. "
            "Move it away to rebuild it without them.",
            report_file,
        )
        return report_file
    return write_report(run, show_text)
