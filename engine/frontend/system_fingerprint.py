"""The name under which clients see a version of the weights."""


def system_fingerprint(weights_version: str) -> str:
    return f"fp_{weights_version[:16]}"
