"""The bundled stages. A project's scripts call each module's `main`, and nothing else here."""

from harness.errors import require_train_extra
from harness.recording.process import exiting_on_error
from harness.recording.tuning import limit_spinning, spare_the_collector

spare_the_collector()
limit_spinning()

# Here, because a stage's own imports of torch would end in a traceback.
with exiting_on_error("harness"):
    require_train_extra()
