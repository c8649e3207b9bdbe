"""Each protocol maps its body to a neutral request, and the deltas back to its own events."""
