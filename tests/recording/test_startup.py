"""A stage ends quickly where it can, and quietly always."""

import subprocess
import sys

import pytest

# As with nanobind's own types: what is still there when Python has ended is a leak.
PROGRAM = """
import os
from harness.recording.process import spare_the_collector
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
