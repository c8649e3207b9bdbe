"""Finds markers in text that arrives in parts."""

from collections.abc import Iterable


def unfinished_length(text: str, marker: str) -> int:
    """How many characters at the end of `text` could be the beginning of `marker`."""
    start = text.find(marker[0], max(0, len(text) - len(marker) + 1))
    while start >= 0 and not marker.startswith(text[start:]):
        start = text.find(marker[0], start + 1)
    return len(text) - start if start >= 0 else 0


def find_first(text: str, markers: Iterable[str], *, is_last: bool) -> tuple[int, str]:
    """Where the first of `markers` stands, and which it is.

    With "" for the marker: how much of the text is certain to come before any.
    """
    markers = list(markers)
    unfinished = max((unfinished_length(text, it) for it in markers if not is_last), default=0)
    found = ((text.find(marker), marker) for marker in markers if marker in text)
    return min((len(text) - unfinished, ""), *found, (len(text), ""))
