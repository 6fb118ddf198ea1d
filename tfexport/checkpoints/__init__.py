"""Safetensors checkpoints and LoRA adapters, read tensor by tensor without PyTorch."""
