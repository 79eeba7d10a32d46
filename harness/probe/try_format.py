"""Load the tokenizer and format a few rows, as `train` will after the gates.

The probe runs this as a program, since it needs transformers.
"""

import os
from typing import Any

from harness.config import Data, Model
from harness.data.tokens import load_tokenizer, tiny_tokenizer
from harness.kernels.hiding import import_transformers
from harness.probe.params import read_params
from harness.project.dvc_yaml import Project
from harness.receipts import external_inputs
from harness.recording.process import exiting_on_error
from harness.tasks import TASKS


def try_format(data: Data, model: Model) -> None:
    template = external_inputs.chat_template_file(data).get(external_inputs.CHAT_TEMPLATE)
    task = TASKS[data.task]
    form = task.make_format(data, _tokenizer(model), template)
    form.describe()
    for path in external_inputs.data_files(data).values():
        form.encode_for_training(task.trial_examples(path, data))


def _tokenizer(model: Model) -> Any:
    if folder := external_inputs.base_folder(model).get(external_inputs.BASE):
        return load_tokenizer(folder, remote_code=model.remote_code)
    # The tiny base's own is not trained yet. This one differs from it only in its merges.
    return tiny_tokenizer([])


if __name__ == "__main__":
    with exiting_on_error("probe"):
        params = read_params(Project.find())
        os.environ["TRANSFORMERS_NO_ADVISORY_WARNINGS"] = "1"  # or it says that it found no torch
        import_transformers(*(() if params.model.remote_code else ("torch",)))
        try_format(params.data, params.model)
