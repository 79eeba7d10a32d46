"""The runtime: everything outside the project that decides the numbers."""

import functools
import json
import os
import platform
import re
import subprocess
import sys
from collections.abc import Iterable, Mapping
from pathlib import Path
from typing import Any

from harness.config import Runtime
from harness.errors import UsageError
from harness.identity.packages import describe_packages

_SECRET_NAME = re.compile(
    r"secret|passw(or)?d|passphrase|credential|(token|(api|access|private)key)($|[^a-z])"
    r"|(^|[^a-z])(auth|authorization|key|pat|pass|pwd|cookie|sig|signature)($|[^a-z])",
    re.IGNORECASE,
)
_NUMERIC_VARIABLES = re.compile(
    r"ATEN_CPU_CAPABILITY|CUBLAS_WORKSPACE_CONFIG|(DNNL|ONEDNN)_(MAX_CPU_ISA|DEFAULT_FPMATH_MODE)"
    r"|MKL_(CBWR|ENABLE_INSTRUCTIONS|NUM_THREADS)|OMP_NUM_THREADS|OPENBLAS_CORETYPE"
    r"|NVIDIA_TF32_OVERRIDE|TORCH_ALLOW_TF32_CUBLAS_OVERRIDE|NCCL_(ALGO|PROTO)"
    r"|TRITON_(DEFAULT_FP_FUSION|F32_DEFAULT|INTERPRET)|FLA_\w+"
)
_NUMERIC_INSTRUCTIONS = re.compile(r"avx.*|amx.*|fma|f16c|sse4.*|asimd.*|sve.*|bf16|i8mm")


def measure_runtime(settings: Runtime | None, packages: Iterable[str]) -> dict[str, Any]:
    """Without `settings`, the device is the one that torch has started in this process."""
    torch = sys.modules.get("torch")
    runtime: dict[str, Any] = {
        "python": platform.python_version(),
        "architecture": platform.machine(),
        "environment": numeric_environment(os.environ),
        "packages": describe_packages(packages),
    }
    on_gpu = settings.device == "cuda" if settings else torch and torch.cuda.is_initialized()
    runtime["device"] = "cuda" if on_gpu else "cpu"
    runtime |= {"gpu": describe_gpu()} if on_gpu else {"cpu": describe_cpu()}
    if torch:
        runtime |= {"threads": torch.get_num_threads(), "numerics": _torch_numerics(torch)}
    elif settings:
        runtime["threads"] = settings.threads
    return runtime


def require_device(device: str) -> None:
    if device == "cuda":
        describe_gpu()
        torch = sys.modules.get("torch")
        if torch and not torch.cuda.is_available():
            raise UsageError(f"runtime.device is cuda, but torch {torch.__version__} has no CUDA")


def numeric_environment(environment: Mapping[str, str]) -> dict[str, str]:
    return {
        name: value
        for name, value in environment.items()
        if _NUMERIC_VARIABLES.fullmatch(name) and not _SECRET_NAME.search(name) and "/" not in value
    }


def local_rank() -> int:
    """Which of this machine's ranks this process is, and so which GPU it takes."""
    local = os.environ.get("LOCAL_RANK", "")
    return int(local) if local.isdecimal() and os.environ.get("WORLD_SIZE", "1") != "1" else 0


def describe_gpu() -> dict[str, str]:
    """The GPU that torch uses in this process, or else the one that this rank will take."""
    torch = sys.modules.get("torch")
    started = torch and torch.cuda.is_initialized()
    found = _describe_gpu(torch.cuda.current_device() if torch and started else local_rank())
    return {key: value for key, value in found.items() if key != "bytes"}  # they decide no bit


def gpu_bytes() -> int:
    return _describe_gpu(local_rank())["bytes"]


@functools.cache
def _describe_gpu(ordinal: int) -> dict[str, Any]:
    command = [sys.executable, "-I", "-S", str(Path(__file__).with_name("gpu.py")), str(ordinal)]
    done = subprocess.run(command, capture_output=True, text=True)
    if done.returncode:
        raise UsageError(f"runtime.device is cuda, but no GPU can be used: {done.stderr.strip()}")
    return json.loads(done.stdout)


@functools.cache
def describe_cpu() -> dict[str, str]:
    if sys.platform == "darwin":
        brand = subprocess.check_output(["/usr/sbin/sysctl", "-n", "machdep.cpu.brand_string"])
        return {"model": brand.decode().strip(), "instructions": ""}
    first_core = Path("/proc/cpuinfo").read_text().partition("\n\n")[0]
    info = dict(re.findall(r"^(.+?)\s*: (.*)$", first_core, re.MULTILINE))
    flags = (info.get("flags") or info.get("Features", "")).split()
    return {
        "model": info.get("model name") or f"{info.get('CPU implementer')}/{info.get('CPU part')}",
        "instructions": " ".join(sorted(filter(_NUMERIC_INSTRUCTIONS.fullmatch, flags))),
    }


def _torch_numerics(torch: Any) -> dict[str, Any]:
    backends = torch.backends
    return {
        "deterministic_algorithms": torch.are_deterministic_algorithms_enabled(),
        "cudnn_benchmark": backends.cudnn.benchmark,
        "cudnn_fp32": backends.cudnn.conv.fp32_precision,
        "matmul_fp32": backends.cuda.matmul.fp32_precision,
        "matmul_bf16_reduced_sums": backends.cuda.matmul.allow_bf16_reduced_precision_reduction,
    }
