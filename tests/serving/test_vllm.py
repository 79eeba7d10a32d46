"""Against a real vLLM, if one is on PATH. It needs an environment of its own, so CI has none."""

import contextlib
import os
import shlex
import shutil
import signal
import subprocess
import time

import httpx
import pytest

from tests.pipeline.driving import run
from tests.pipeline.forked import free_port

pytestmark = [
    pytest.mark.xdist_group("served"),
    pytest.mark.skipif(not shutil.which("vllm"), reason="vllm is not on PATH"),
]
SMALL = "--enforce-eager --max-model-len 128 --max-num-seqs 4 --language-model-only"
QUIET = {"VLLM_NO_USAGE_STATS": "1", "VLLM_HOST_IP": "127.0.0.1", "VLLM_CPU_KVCACHE_SPACE": "1"}


@contextlib.contextmanager
def as_its_readme_says(folder, base):
    line = (folder / "README.md").read_text().split("```sh\n")[1].splitlines()[0]
    port = free_port()
    line = f"{line} {SMALL} --host 127.0.0.1 --port {port}".replace("path/to/the/base", base)
    options = {"cwd": folder, "env": os.environ | QUIET, "start_new_session": True}
    with subprocess.Popen(shlex.split(line), **options) as server:
        try:
            while not is_up(url := f"http://127.0.0.1:{port}"):
                assert server.poll() is None
                time.sleep(1)
            yield url
        finally:
            os.killpg(server.pid, signal.SIGTERM)


def is_up(url):
    with contextlib.suppress(httpx.TransportError):
        return httpx.get(f"{url}/health", trust_env=False).is_success


@pytest.mark.parametrize("form", ["peft", "merged"])
def test_the_export_passes_and_the_base_beside_it_does_not(exported, project, form):
    flags = [f"--format={form}", "--name=vllm", "--max-drop=0.1", "-o", "out"]
    done = run(project.root, "harness", "export", *flags)
    assert done.returncode == 0, done.stdout
    base = f"{exported.root}-base"
    models = {"adapter": "adapter", base: "base"} if form == "peft" else {"merged": "adapter"}
    with as_its_readme_says(project / "out", base) as url:
        for model, outcome in models.items():
            done = project.harness("check-server", url, "--export=vllm", "--model", model, "--full")
            seen = project.receipt("server").server_check
            assert (seen.server, seen.outcome) == ("vLLM", outcome), done
