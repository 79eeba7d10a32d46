"""`train.memory_gib` in the real stage. Dropout is on."""

import re
from signal import SIGKILL

import pytest

from harness.receipts.codec import read_receipt
from tests.pipeline.driving import set_params

pytestmark = pytest.mark.xdist_group("own")


def test_a_run_resumes_under_another_budget_and_ends_with_the_results_of_none(own, forked):
    before = read_receipt(own / "receipts/train.json")
    set_params(own, train={"memory_gib": 1e-6})
    codes, printed = forked.run()
    assert codes == [2]
    least = float(re.search(r"this run needs (\S+) with every layer recomputed", printed)[1])

    set_params(own, train={"memory_gib": least})
    codes, printed = forked.run(kill=(0, 6))
    assert codes == [-SIGKILL]
    assert re.search(r"(\d+) of \1 layers are recomputed in full", printed)

    set_params(own, train={"memory_gib": 1})
    codes, printed = forked.run()
    assert codes == [0]
    assert "train: in 1 GiB, 0 of " in printed
    assert "resuming after step 4," in printed
    after = read_receipt(own / "receipts/train.json")
    assert (after.outputs, after.results) == (before.outputs, before.results)
