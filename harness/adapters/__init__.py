"""Check a PEFT adapter against its base, and install it with adapted-native arithmetic."""

from harness.adapters.graphs import Graphs
from harness.adapters.install import install_adapter
from harness.adapters.installed import InstalledAdapter
from harness.adapters.layers import DeltaLinear, GroupedDeltaLinear

__all__ = ["DeltaLinear", "Graphs", "GroupedDeltaLinear", "InstalledAdapter", "install_adapter"]
