"""Fingerprint the runtime, so that DVC reruns the stages when it changes."""

from harness.receipts.probe import write_fingerprints
from harness.receipts.project import Project
from harness.receipts.recording import exiting_on_error
from harness.receipts.volume import settle_finished


def main() -> None:
    with exiting_on_error("probe"):
        project = Project.find()
        write_fingerprints(project)
        settle_finished(project)
