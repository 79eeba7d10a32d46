"""The sections of params.yaml that several stages read, as frozen, typed values.

A section of one stage lies with its code, as `training/config.py` does, so that a new option
reruns no earlier stage.
"""

from harness.config.data import BUILT_IN_DATA, Data, TaskAlone
from harness.config.kernels import Arithmetic, Kernel, Kernels
from harness.config.model import GENERIC, TINY, TINY_VOCABULARY, BaseFormat, Family, Model
from harness.config.runtime import Device, Precision, Runtime

__all__ = [
    "BUILT_IN_DATA",
    "GENERIC",
    "TINY",
    "TINY_VOCABULARY",
    "Arithmetic",
    "BaseFormat",
    "Data",
    "Device",
    "Family",
    "Kernel",
    "Kernels",
    "Model",
    "Precision",
    "Runtime",
    "TaskAlone",
]
