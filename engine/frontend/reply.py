"""The parts of a chat answer, in the order in which the model writes them."""

from dataclasses import dataclass


@dataclass(slots=True)
class Reasoning:
    text: str


@dataclass(slots=True)
class Text:
    text: str


@dataclass(slots=True)
class Call:
    name: str


@dataclass(slots=True)
class Arguments:
    """More of the latest call's JSON."""

    text: str


Part = Reasoning | Text | Call | Arguments


def extend(parts: list[Part], part: Part) -> None:
    """Add `part`, so that none is empty and no two neighbours could be one."""
    if isinstance(part, Call):
        parts.append(part)
    elif parts and isinstance(parts[-1], type(part)):
        parts[-1].text += part.text
    elif part.text:
        parts.append(part)
