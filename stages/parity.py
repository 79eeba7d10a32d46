"""Check the kernels and the tiny model against their references."""

from harness.pipeline.parity import main

if __name__ == "__main__":
    main()
