"""What takes a stage seconds to import, for the process that `Forked` forks from."""

from importlib import import_module

from harness.kernels.packages import hide_fla

for name in ("harness.pipeline.train", "harness.pipeline.evaluate", "peft"):
    import_module(name)
hide_fla()
