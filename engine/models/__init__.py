"""From a checkpoint to logits: its description, its weights and the forward pass."""
