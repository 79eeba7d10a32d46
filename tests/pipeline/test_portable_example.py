"""examples/portable, replayed on this CPU as its README says. Its receipts are from a GPU."""

import shutil
from pathlib import Path

from harness.receipts.codec import read_receipt
from tests.pipeline.driving import run
from tests.pipeline.test_spot_checks import commit

EXAMPLE = Path(__file__).parents[2] / "examples/portable"


def test_a_cpu_gives_the_bits_that_a_gpu_gave(tmp_path):
    for stage in ("train", "evaluate"):
        assert read_receipt(EXAMPLE / f"receipts/{stage}.json").inputs.runtime["device"] == "cuda"
    assert run(tmp_path, "harness", "init", "project").returncode == 0
    shutil.copy(EXAMPLE / "params.yaml", project := tmp_path / "project")
    shutil.copytree(EXAMPLE / "receipts", project / "receipts", dirs_exist_ok=True)
    assert run(project, "prepare", PYTHONPATH=str(EXAMPLE)).returncode == 0
    commit(project)

    done = run(project, "harness", "replay", CUDA_VISIBLE_DEVICES="")

    assert done.returncode == 0, done.stdout
    assert "same bits: data, held_out, build, train, evaluate\n" in done.stdout
    assert "passed again on this machine: parity, repeat" in done.stdout
