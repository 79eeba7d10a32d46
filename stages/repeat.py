"""Check that the kernels and three training steps give the same bits again."""

from harness.pipeline.repeat import main

if __name__ == "__main__":
    main()
