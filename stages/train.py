"""Train the LoRA adapter and its heads."""

from harness.pipeline.train import main

if __name__ == "__main__":
    main()
