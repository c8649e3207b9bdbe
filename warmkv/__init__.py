"""WarmKV: an LLM inference server whose prefix cache never leaks, stalls or changes an answer."""
