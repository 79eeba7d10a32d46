"""The receipt, its one codec, and the recording of a stage. Nothing here imports torch."""
