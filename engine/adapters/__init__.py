"""LoRA adapters: from a name to a content, and from there into a device's memory."""
