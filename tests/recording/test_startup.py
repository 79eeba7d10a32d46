"""A stage starts, runs and ends quickly where it can, and ends quietly always."""

import os
import subprocess
import sys

import pytest

from harness.recording.tuning import SPIN_COUNT

# As with nanobind's own types: what is still there when Python has ended is a leak.
PROGRAM = """
import os
from harness.recording.tuning import spare_the_collector
spare_the_collector()
meta = type("nb_meta", (type,), {{"__module__": "{module}"}})
class Held:
    def __del__(self, write=os.write):
        write(1, b"collected")
held = Held()
held.cycle = held
"""


@pytest.mark.parametrize(("module", "printed"), [("nanobind", "collected"), ("other", "")])
def test_the_last_collection_is_skipped_unless_nanobind_would_report_it(module, printed):
    command = [sys.executable, "-c", PROGRAM.format(module=module)]
    done = subprocess.run(command, capture_output=True, text=True, check=True)
    assert (done.stdout, done.stderr) == (printed, "")


def printed(program, **variables):
    own = {k: v for k, v in os.environ.items() if k not in ("OMP_WAIT_POLICY", "GOMP_SPINCOUNT")}
    command = [sys.executable, "-c", program]
    done = subprocess.run(command, env=own | variables, capture_output=True, text=True, check=True)
    return done.stdout + done.stderr


@pytest.mark.slow
@pytest.mark.parametrize(
    ("setting", "spins"),
    [({}, SPIN_COUNT), ({"GOMP_SPINCOUNT": "77"}, 77), ({"OMP_WAIT_POLICY": "PASSIVE"}, 0)],
)
def test_openmp_in_a_stage_spins_briefly_unless_the_user_has_chosen(setting, spins):
    shown = printed("import harness.pipeline.build", OMP_DISPLAY_ENV="verbose", **setting)
    assert f"GOMP_SPINCOUNT = '{spins}'" in shown


FAULTS = """
import resource, numpy
from harness.recording.tuning import keep_freed_memory
{}
def faults():
    before = resource.getrusage(resource.RUSAGE_SELF).ru_minflt
    held = [numpy.ones(1 << 17) for _ in range(50)]
    return resource.getrusage(resource.RUSAGE_SELF).ru_minflt - before
print([faults() for _ in range(3)][-1] > 1000)
"""


def test_freed_memory_is_used_again_without_page_faults():
    found = [printed(FAULTS.format(call)) for call in ("", "keep_freed_memory()")]
    assert found == ["True\n", "False\n"]


@pytest.mark.slow
def test_transformers_leaves_out_the_packages_for_images_and_others_still_find_them(tmp_path):
    (tmp_path / "scipy.py").write_text("print('imported')")
    program = (
        "from harness.kernels.hiding import import_transformers\n{}\n"
        "from transformers.utils import is_scipy_available as has; print(has()); import scipy"
    )
    calls = ("", "import_transformers()")
    found = [printed(program.format(call), PYTHONPATH=str(tmp_path)).split() for call in calls]
    assert "True" in found[0]
    assert found[1] == ["False", "imported"]
