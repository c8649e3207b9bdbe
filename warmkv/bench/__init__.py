"""Measures an OpenAI-compatible server. It shares a CPU with that server, so it loads no torch."""


class BenchError(Exception):
    """A server or a saved run cannot be used. The message is one line, written for the user."""
