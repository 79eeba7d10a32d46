"""One short script a stage, each started as `python -m stages.NAME`."""

from harness.errors import require_train_extra
from harness.receipts.recording import exiting_on_error

# Here, because a stage's own imports of torch would end in a traceback.
with exiting_on_error("harness"):
    require_train_extra()
