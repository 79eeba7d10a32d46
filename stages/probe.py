"""Fingerprint the runtime, so that DVC reruns the stages when it changes."""

from harness.pipeline.probe import main

if __name__ == "__main__":
    main()
