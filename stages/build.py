"""Make the tiny Qwen3.5, and store it in BF16."""

from harness.pipeline.build import main

if __name__ == "__main__":
    main()
