"""Score the adapter on the test split, with adapted-native arithmetic."""

from harness.pipeline.evaluate import main

if __name__ == "__main__":
    main()
