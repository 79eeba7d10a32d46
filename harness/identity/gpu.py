"""Name the GPU that CUDA would use, without torch.

Run as a script: starting CUDA in the caller would fix its visible devices and spoil its forks.
"""

import ctypes
import json
import sys

_CAPABILITY_MAJOR, _CAPABILITY_MINOR = 75, 76


def describe_gpu(ordinal: int = 0) -> dict[str, str | int]:
    cuda, nvml = ctypes.CDLL("libcuda.so.1"), ctypes.CDLL("libnvidia-ml.so.1")
    device, major, minor = ctypes.c_int(), ctypes.c_int(), ctypes.c_int()
    name, driver = ctypes.create_string_buffer(256), ctypes.create_string_buffer(256)
    _call(cuda.cuInit, 0)
    if ordinal:
        count = ctypes.c_int()
        _call(cuda.cuDeviceGetCount, ctypes.byref(count))
        if count.value == 1:  # as when a scheduler shows each rank only its own
            ordinal = 0
        elif ordinal >= count.value:
            raise OSError(f"local rank {ordinal} has no GPU of its own: {count.value} are visible")
    _call(cuda.cuDeviceGet, ctypes.byref(device), ordinal)
    _call(cuda.cuDeviceGetName, name, len(name), device)
    _call(cuda.cuDeviceGetAttribute, ctypes.byref(major), _CAPABILITY_MAJOR, device)
    _call(cuda.cuDeviceGetAttribute, ctypes.byref(minor), _CAPABILITY_MINOR, device)
    memory = ctypes.c_size_t()
    _call(cuda.cuDeviceTotalMem_v2, ctypes.byref(memory), device)
    _call(nvml.nvmlInit_v2)
    _call(nvml.nvmlSystemGetDriverVersion, driver, len(driver))
    return {
        "name": name.value.decode(),
        "capability": f"{major.value}.{minor.value}",
        "driver": driver.value.decode(),
        "bytes": memory.value,
    }


def _call(function: "ctypes._NamedFuncPointer", *arguments: object) -> None:
    if status := function(*arguments):
        raise OSError(f"{function.__name__} gave error {status}")


if __name__ == "__main__":
    try:
        json.dump(describe_gpu(*map(int, sys.argv[1:])), sys.stdout)
    except OSError as error:
        sys.exit(str(error))
