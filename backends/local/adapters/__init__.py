"""LoRA adapters, which share their base model's weights and its forward passes."""
