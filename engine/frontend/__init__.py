"""What callers meet: text, templates, grammars, the offline `LLM` and the async engine."""
