"""A classifier's export, through the command. tests/serving has those of a model that generates."""

import pytest

from harness.receipts.codec import read_receipt
from tests.pipeline.driving import run, set_params

pytestmark = pytest.mark.xdist_group("own")


def test_with_one_head_it_is_scored_and_no_server_check_takes_it(own, forked):
    set_params(own, data={"labels": ["type"]})
    for stage in ("data", "held_out", "train", "evaluate"):
        assert forked.run(stage)[0] == [0]
    done = run(own, "harness", "export", "--format=merged", "--max-drop=0.1", "-o", "out")
    assert done.returncode == 0, done.stdout
    native, export = (
        read_receipt(own / f"receipts/{x}.json") for x in ("evaluate", "export-merged")
    )
    check, was, now = export.export_check, *(x.scoring.scores["type"] for x in (native, export))
    assert now.correct == was.correct + check.flipped.gained - check.flipped.lost
    assert 0 < check.divergence < 0.2
    assert run(own, "harness", "audit", "out").returncode == 0
    refused = run(own, "harness", "check-server", "http://127.0.0.1:1")
    assert (refused.returncode, "is a classifier" in refused.stdout) == (2, True)
