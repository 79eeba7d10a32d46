"""Plant each fault, and print which gate caught it: `python -m benchmarks.catch_rate`.

Arguments choose the faults whose names hold one of them.
"""

import sys

from benchmarks.faults.catalogue import FAULTS
from benchmarks.faults.trial import Trial, cases_over, open_trial


def judge(trial: Trial, fault: str) -> tuple[str | None, bool]:
    """The first case that failed, and whether any would have under the fixed ceilings alone."""
    caught_by = None
    for job in cases_over(fault):
        if caught_by and job.mode == "repeat":
            break
        outcome, over_ceiling = trial.run(fault, job)
        if outcome.status == "not run":
            sys.exit(f"{fault}: {job.name} did not run: {outcome.obstacle}")
        if outcome.status == "fail" and not caught_by:
            caught_by = f"{job.mode} {job.gate}, {job.case}: {outcome.report.worst.tensor}"
        if over_ceiling:
            return caught_by, True
    return caught_by, False


def main() -> None:
    chosen = {
        name: fault
        for name, fault in FAULTS.items()
        if any(x in name for x in sys.argv[1:] or [""])
    }
    caught = by_ceilings = 0
    print("| kind | fault | first caught by | fixed ceilings alone |\n| --- | --- | --- | --- |")
    with open_trial() as trial:
        for name, fault in chosen.items():
            caught_by, over_ceiling = judge(trial, name)
            caught += caught_by is not None
            by_ceilings += over_ceiling
            cells = (
                fault.kind,
                name,
                caught_by or "MISSED",
                "caught" if over_ceiling else "missed",
            )
            print(f"| {' | '.join(cells)} |", flush=True)
    print(f"\n{caught} of {len(chosen)} caught; {by_ceilings} by the fixed ceilings alone")
    sys.exit(0 if caught == len(chosen) else 1)


if __name__ == "__main__":
    main()
