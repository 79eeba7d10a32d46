"""The gates on a whole small model, with PEFT's LoRA and the real training step."""
