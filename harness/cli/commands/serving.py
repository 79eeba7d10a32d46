"""`harness export` and `check-server`: from the score to the server."""

from pathlib import Path
from typing import Annotated, NoReturn

import typer

from harness.cli.output import JsonFlag, finish, option
from harness.cli.render.scores import describe_score
from harness.cli.render.serving import export_rows, server_rows
from harness.cli.render.text import Row, aligned, without_repeats
from harness.config.structuring import structure
from harness.errors import require_train_extra
from harness.receipts.findings import Finding
from harness.receipts.receipt import Receipt


def export(
    out: Annotated[Path, option("The folder to write.", "-o", "--output")],
    form: Annotated[
        str | None, option("peft, merged, gguf-lora or gguf. Default: export.format.", "--format")
    ] = None,
    quantize: Annotated[str | None, option("For GGUF: q8_0 or q4_k_m. Default: F16.")] = None,
    max_drop: Annotated[float | None, option("Default: export.max_drop.")] = None,
    name: Annotated[
        str | None, option("Writes receipts/NAME.json. Default: export-FORMAT[-QUANTIZE].")
    ] = None,
    as_json: JsonFlag = False,
) -> None:
    """Write the scored adapter for a server, and score the files that were written."""
    require_train_extra()
    from harness.pipeline.export import export_to

    given = {"format": form, "quantize": quantize, "max_drop": max_drop}
    run = export_to(out, name, {key: value for key, value in given.items() if value is not None})
    if (receipt := run.receipt) and receipt.export_check:
        failures = receipt.results.get("failures", [])
        rows = [
            ("wrote", "no model, for it failed" if failures else str(out)),
            *export_rows(receipt.export_check),
        ]
        findings = [Finding("export", receipt.stage, "score", found=one) for one in failures]
        rows += [("FAILED", failure) for failure in failures]
        _report(receipt, rows, findings, int(bool(failures)), as_json)


def check_server(
    url: Annotated[str, typer.Argument(metavar="URL", help="As http://HOST:PORT.")],
    model: Annotated[str | None, option("Its name at the server, if that has several.")] = None,
    exported: Annotated[
        str | None, option("The export's receipt, by name, if there are several.", "--export")
    ] = None,
    full: Annotated[bool, option("Also score the whole test split.", "--full")] = False,
    explicit_thinking: Annotated[
        bool, option("Its clients send enable_thinking themselves.", "--explicit-thinking")
    ] = False,
    seed: Annotated[int, typer.Option(help="Draws the rows.")] = 0,
    timeout: Annotated[float, typer.Option(help="Seconds for one request.")] = 60,
    name: Annotated[str, typer.Option(help="Writes receipts/NAME.json.")] = "server",
    as_json: JsonFlag = False,
) -> None:
    """Does this server run the model that was scored? Its key goes in HARNESS_API_KEY."""
    from harness.serving.command import Config, observe

    given = {"seed": seed, "full": full, "explicit_thinking": explicit_thinking, "timeout": timeout}
    config = structure(given, Config)
    run = observe(url, model, exported, name, config)
    if (receipt := run.receipt) and (check := receipt.server_check):
        findings = [
            Finding("server", name, *fault[:1], found=fault[1]) for fault in check.faults.items()
        ]
        findings += [Finding("server", name, "unknown", found=doubt) for doubt in check.doubts]
        code = 1 if check.faults else 3 if check.doubts else 0
        _report(receipt, list(server_rows(check)), findings, code, as_json)


def _report(
    receipt: Receipt, rows: list[Row], findings: list[Finding], code: int, as_json: bool
) -> NoReturn:
    path = f"receipts/{receipt.stage}.json"
    rows[1:1] = [("score", describe_score(*item)) for item in receipt.scoring.heads.items()]
    lines = aligned(without_repeats([*rows, ("receipt", path)]))
    finish(lines, findings, exit_code=code, as_json=as_json, receipt=path, **receipt.results)
