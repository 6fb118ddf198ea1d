"""These read safetensors checkpoints and LoRA adapters tensor by tensor, without PyTorch."""
