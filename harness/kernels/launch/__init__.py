"""How Triton's kernels are compiled, configured, interpreted and counted."""
