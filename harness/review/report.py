"""What a review comes to."""

from attrs import define, field

from harness.errors import worst_exit_code
from harness.receipts.findings import Finding

CANNOT_TELL = ("absent", "dangling", "no-receipts", "lost-receipt", "unsearched", "unchecked")
CANNOT_REPLAY = (
    "live-code",
    "not-replayed",
    "other-libraries",
    "other-runtime",
    "unrepeatable",
    "withheld",
)
_EXIT_CODES = {"unreadable": 2} | dict.fromkeys(CANNOT_TELL + CANNOT_REPLAY, 3)


@define
class Report:
    findings: list[Finding] = field(factory=list)
    remarks: list[Finding] = field(factory=list)
    """Worth knowing, and with no bearing on the exit code."""

    def add(self, other: "Report") -> None:
        """Two checks may find the same fault."""
        for own, more in ((self.findings, other.findings), (self.remarks, other.remarks)):
            for finding in more:
                if finding not in own:
                    own.append(finding)

    @property
    def exit_code(self) -> int:
        counted = [finding for finding in self.findings if not finding.details.get("allowed")]
        return worst_exit_code(_EXIT_CODES.get(finding.kind, 1) for finding in counted)
