"""Numbers and other people's words, made fit to show."""

MAX_LINE_CHARACTERS = 300


def number(value: float) -> str:
    """At least three significant digits from 1 up, and never an exponent."""
    return f"{value:,.{0 if value >= 100 else 1 if value >= 10 else 2}f}"


def one_line(text: str) -> str:
    """A label or a server's words as one short line that cannot steer a terminal."""
    printable = "".join(c if c.isprintable() else " " for c in text[:MAX_LINE_CHARACTERS])
    return " ".join(printable.split())
