"""The OpenAI HTTP API over any source of tokens. No Ray."""
