"""Record a run: check its upstream, digest its inputs and outputs, and write its receipt."""
