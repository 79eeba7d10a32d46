"""Right and wrong servers, each a real `llama-server`, and what the check makes of them."""

import contextlib
import functools
import json
from collections.abc import Iterable
from pathlib import Path
from typing import NamedTuple

from harness.evaluation.reference import read_reference
from harness.export.gguf.programs import started
from harness.project.layout import REFERENCE
from harness.receipts.codec import read_receipt
from harness.serving.check import Observed, check_server, draw_rows
from harness.serving.connecting import connect
from harness.serving.endpoint import Endpoint

KEY = "the-study-s-key-0123456789"
# Not as the export ran: other threads, several slots, and another kernel for attention.
ELSEWHERE = ["--threads", "2", "--parallel", "2", "--ctx-size", "1024", "--flash-attn", "off"]
OTHER_TEMPLATE = "{% for m in messages %}{{ m.role }}: {{ m.content }}\n{% endfor %}assistant:"


class Case(NamedTuple):
    export: str
    options: list[str | Path]
    expected: str


def cases(exports: Path, wrong: Path, suffix: str) -> dict[str, Case]:
    """`exports` has a folder named for each receipt, and `suffix` is a quantization's, if any."""
    merged, lora = f"export-gguf{suffix}", f"export-gguf-lora{suffix}"
    model: list[str | Path] = ["--model", exports / merged / "model.gguf"]
    base: list[str | Path] = ["--model", exports / lora / "base.gguf"]
    adapter = exports / lora / "adapter.gguf"

    def other(*options: str | Path) -> Case:
        return Case(lora, [*base, *options], "other-model")

    return {
        "the merged model": Case(merged, model, "adapter"),
        "the base and the adapter": Case(lora, [*base, "--lora", adapter], "adapter"),
        "no adapter": Case(lora, base, "base"),
        "scale 0.5": other("--lora-scaled", f"{adapter}:0.5"),
        "another seed": other("--lora", wrong / "seed.gguf"),
        "half the layers": other("--lora", wrong / "half.gguf"),
        "another template": Case(merged, [*model, "--chat-template", OTHER_TEMPLATE], "template"),
        "scale 0.9": other("--lora-scaled", f"{adapter}:0.9"),
        "an earlier checkpoint": other("--lora", wrong / "earlier.gguf"),
    }


def observe(root: Path, case: Case, seeds: Iterable[int]) -> list[Observed]:
    reference = read_reference(root / REFERENCE)
    export = read_receipt(root / f"receipts/{case.export}.json").export_check
    if export is None:
        raise ValueError(f"{case.export} is no export")
    with (
        started([*case.options, "--jinja", *ELSEWHERE], KEY) as url,
        contextlib.closing(Endpoint(url, KEY, 60)) as endpoint,
    ):
        # The draws share their rows, so each request is made once.
        once = functools.cache(lambda path, body, ask=endpoint.ask: ask(path, json.loads(body)))
        vars(endpoint)["ask"] = lambda path, body=None: once(path, json.dumps(body))
        server = connect(endpoint, None)
        return [check_server(server, reference, draw_rows(reference, x), export) for x in seeds]
