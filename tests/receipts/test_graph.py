"""Walking and ordering receipts."""

from harness.receipts.graph import ancestors, in_order
from harness.receipts.receipt import Inputs, Receipt


def run(stage, *cites, reads=(), writes=()):
    digests = {"sha256": "0" * 64}
    upstream = {one.stage: one.id for one in cites}
    inputs = Inputs(upstream=upstream, artifacts=dict.fromkeys(reads, digests))
    return Receipt(stage, "pass", inputs, dict.fromkeys(writes, digests), {})


def test_each_ancestor_comes_once_the_nearest_first_and_a_lost_one_as_none():
    root, lost = run("root"), run("lost")
    left, right = run("left", root, lost), run("right", root)
    known = {one.id: one for one in (root, left, right)}
    assert list(ancestors(run("top", left, right), known.get)) == [left, right, root, None]


def test_a_receipt_follows_what_it_cites_or_reads_and_otherwise_its_name():
    cited, written = run("z"), run("y", writes=["rows"])
    receipts = [run("a", cited), run("b", reads=["rows"]), cited, written]
    assert [one.stage for one in in_order(receipts)] == ["y", "z", "a", "b"]


def test_runs_that_read_each_others_files_are_all_ordered():
    first, second = run("a", reads=["x"], writes=["y"]), run("b", reads=["y"], writes=["x"])
    receipts = [run("c", second), second, first, run("z")]
    assert [one.stage for one in in_order(receipts)] == ["z", "a", "b", "c"]
