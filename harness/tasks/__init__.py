"""The tasks that `data.task` names. Reading data needs no torch, so none imports it up front."""

from harness.tasks.classify import Classify
from harness.tasks.generate import Generate
from harness.tasks.interface import Task

TASKS: dict[str, Task] = {"classify": Classify(), "generate": Generate()}
