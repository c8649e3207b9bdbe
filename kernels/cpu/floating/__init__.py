"""Matrix multiplication and attention in float32."""
