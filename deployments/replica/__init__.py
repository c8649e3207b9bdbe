"""The Engine process: one engine, the delivery of its tokens, and its KV transfers."""
