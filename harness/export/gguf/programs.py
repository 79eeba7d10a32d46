"""Run llama.cpp's programs, as they are found on PATH."""

import contextlib
import os
import re
import secrets
import shutil
import socket
import subprocess
import tempfile
import time
from collections.abc import Iterator, Sequence
from pathlib import Path

import httpx

from harness.errors import HarnessError, UsageError, one_line
from harness.identity.files import digest_file
from harness.serving.endpoint import Endpoint
from harness.serving.llama_cpp import LlamaServer

SERVER, QUANTIZE = "llama-server", "llama-quantize"
_PREFIX = "LLAMA_"
_PATIENCE = 1800
"""Seconds, for a load or for one long answer."""


def find_program(name: str) -> Path:
    if not (found := shutil.which(name)):
        raise UsageError(
            f"a GGUF export needs llama.cpp's {name} on PATH: "
            "install it, as with `conda install -c conda-forge llama.cpp`"
        )
    return Path(found)


def versions(*, quantizes: bool) -> dict[str, str]:
    said = _run([find_program(SERVER), "--version"])
    found = re.search(r"^version: (.*)", said, re.MULTILINE)
    server = {SERVER: found[1] if found else digest_file(find_program(SERVER))}
    if not quantizes:
        return server
    # It has no flag for its version, and prints that as it starts on a file.
    said = _run([find_program(QUANTIZE), os.devnull, f"{os.devnull}/none", "q8_0"], check=False)
    found = re.search(r"build\W+(\w+ \(\w+\))", said)
    return server | {QUANTIZE: found[1] if found else digest_file(find_program(QUANTIZE))}


def quantize(source: Path, target: Path, kind: str) -> None:
    _run([find_program(QUANTIZE), source, target, kind])


@contextlib.contextmanager
def started(options: Sequence[str | Path], key: str) -> Iterator[str]:
    """A server on loopback, until the block ends. Gives its URL."""
    with socket.socket() as listener:
        listener.bind(("127.0.0.1", 0))
        port = listener.getsockname()[1]
    command = [find_program(SERVER), "--host", "127.0.0.1", "--port", str(port), *options]
    url, environment = f"http://127.0.0.1:{port}", _environment() | {"LLAMA_API_KEY": key}
    with tempfile.TemporaryFile("w+", errors="replace") as log:
        process = subprocess.Popen(
            command, env=environment, stdin=subprocess.DEVNULL, stdout=log, stderr=log
        )
        # If we are killed, its input closes, and it ends the server for us.
        watchdog = subprocess.Popen(
            ["/bin/sh", "-c", f"read line; kill -9 {process.pid}"], stdin=subprocess.PIPE
        )
        try:
            if not _came_up(process, url):
                log.seek(0)
                raise HarnessError(f"{SERVER} did not load the model: {_errors(log.read())}")
            yield url
        finally:
            for child in (watchdog, process):
                child.kill()
                child.communicate()


@contextlib.contextmanager
def serving(model: Path, adapter: Path | None, context: int, threads: int) -> Iterator[LlamaServer]:
    options: list[str | Path] = ["--model", model, "--ctx-size", str(context), "--jinja"]
    options += ["--threads", str(threads), "--parallel", "1", "--cache-ram", "0"]
    # llama.cpp reads this value as CSV, and a path may hold a comma.
    options += ["--lora", '"{}"'.format(str(adapter).replace('"', '""'))] if adapter else []
    key = secrets.token_hex(16)
    with (
        started(options, key) as url,
        contextlib.closing(Endpoint(url, key, _PATIENCE)) as endpoint,
    ):
        yield LlamaServer(endpoint, model.name)


def _came_up(process: subprocess.Popen[bytes], url: str) -> bool:
    deadline = time.monotonic() + _PATIENCE
    with httpx.Client(trust_env=False) as client:
        while process.poll() is None and time.monotonic() < deadline:
            with contextlib.suppress(httpx.TransportError):
                if client.get(f"{url}/health").is_success:
                    return True
            time.sleep(0.05)
    return False


def _run(command: Sequence[str | Path], *, check: bool = True) -> str:
    done = subprocess.run(
        command,
        env=_environment(),
        stdin=subprocess.DEVNULL,
        stdout=subprocess.PIPE,
        stderr=subprocess.STDOUT,
        text=True,
        errors="replace",
    )
    if check and done.returncode:
        raise HarnessError(f"{Path(command[0]).name} failed: {_errors(done.stdout)}")
    return done.stdout


def _environment() -> dict[str, str]:
    """Its variables stand for flags, and one could name another adapter or template."""
    return {name: value for name, value in os.environ.items() if not name.startswith(_PREFIX)}


def _errors(log: str) -> str:
    lines = log.splitlines()
    telling = [line for line in lines if re.search("error|fail|assert", line, re.IGNORECASE)]
    return one_line("; ".join(telling[:3] or lines[-3:]))[:600]
