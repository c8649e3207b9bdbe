"""The inference engine. It knows nothing of Ray or HTTP."""
