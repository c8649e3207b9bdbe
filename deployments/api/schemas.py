"""Reading and validating a body, and what the protocols' bodies share."""

import json
from collections.abc import Iterable, Sized
from itertools import chain
from typing import Annotated, Any, ClassVar, TypeVar

from pydantic import (
    AfterValidator,
    BaseModel,
    Field,
    StrictInt,
    ValidationError,
    WrapValidator,
    model_validator,
)
from pydantic_core import PydanticUseDefault, from_json

from warmkv.deployments.api.errors import ApiError
from warmkv.engine.errors import RequestError

MAX_BODY_BYTES = 8 * 2**20
MAX_MESSAGES = 4096
MAX_PARTS = 512  # of one message's content; also its tool calls, and a request's tools
MAX_PARTS_IN_ALL = 16_384  # parts and tool calls
MAX_SALT_CHARS = 1024

T = TypeVar("T")
B = TypeVar("B", bound="Body")


def _default_if_invalid(value: Any, validate: Any) -> Any:
    try:
        return validate(value)
    except ValidationError:
        raise PydanticUseDefault from None


def _finite(value: T) -> T:
    """JSON's 1e999 is read as infinity, which cannot be written again."""
    json.dumps(value, allow_nan=False)
    return value


# Without `fail_fast`, a list of a million bad entries would make a million errors.
Tokens = Annotated[list[StrictInt], Field(fail_fast=True)]
Parts = Annotated[list[T], Field(max_length=MAX_PARTS, fail_fast=True)]
Messages = Annotated[list[T], Field(max_length=MAX_MESSAGES, fail_fast=True)]
ToolName = Annotated[str, Field(pattern=r"^[A-Za-z0-9_.:/-]{1,128}$")]
Salt = Annotated[str, Field(max_length=MAX_SALT_CHARS)]
FiniteJson = Annotated[dict[str, Any], AfterValidator(_finite)]  # for what a response repeats
# For a field that release 0.1.0 ignored, whatever its value.
Lenient = Annotated[T, WrapValidator(_default_if_invalid)]


class Fields(BaseModel):
    @model_validator(mode="before")
    @classmethod
    def _null_means_absent(cls, data: Any) -> Any:
        if isinstance(data, dict) and None in data.values():
            return {name: value for name, value in data.items() if value is not None}
        return data


class Body(Fields):
    # Fields that would change the answer, each with the value that does not.
    unsupported: ClassVar[dict[str, Any]] = {}
    empty_means_absent: ClassVar[frozenset[str]] = frozenset()

    model: str | None = None


def read_json(text: bytes | bytearray) -> dict[str, Any]:
    """The parser itself refuses more than 200 levels of nesting, and broken Unicode."""
    try:
        data = from_json(text.removeprefix(b"\xef\xbb\xbf"), allow_inf_nan=False)
    except ValueError as error:
        cause = str(error).replace("line 1 column", "column")  # a batch file has its own lines
        raise RequestError(f"The request is not valid JSON: {cause}.") from error
    if not isinstance(data, dict):
        raise RequestError("The request must be a JSON object.")
    return data


def too_large() -> ApiError:
    return ApiError(413, f"The request is larger than the limit of {MAX_BODY_BYTES} bytes.")


def validate(kind: type[B], data: dict[str, Any]) -> B:
    for name in kind.unsupported.keys() & data.keys():
        if _asks(data[name]) and data[name] != kind.unsupported[name]:
            raise RequestError(f"{name} is not supported.", name)
    data = {k: v for k, v in data.items() if k not in kind.empty_means_absent or _asks(v)}
    system = data.get("system") if "system" in kind.model_fields else None
    for name in kind.model_fields.keys() & {"messages", "input"}:
        messages = data[name][: MAX_MESSAGES + 1] if isinstance(data.get(name), list) else []
        if (count := _count_parts([{"content": system}, *messages])) > MAX_PARTS_IN_ALL:
            raise RequestError(
                f"{name} has {count} parts and tool calls in all; the limit is {MAX_PARTS_IN_ALL}.",
                name,
            )
    try:
        return kind.model_validate(data)
    except ValidationError as invalid:
        # Each member of a union reports, and the one that came furthest is the one that was meant.
        errors = invalid.errors(include_url=False)
        same_field = [error for error in errors if error["loc"][0] == errors[0]["loc"][0]]
        error = max(same_field, key=lambda e: (e["type"] == "too_long", len(e["loc"])))
        path = ".".join(str(part) for part in error["loc"] if _is_key(part))
        message = f"{path}: {error['msg']}."
        if error["type"] == "too_long" and isinstance(given := error["input"], Sized):
            message = f"{path} has {len(given)} entries; the limit is {error['ctx']['max_length']}."
        raise RequestError(message, str(error["loc"][0])) from None


def _asks(value: Any) -> bool:
    """Null, empty and false ask for nothing. Zero does."""
    return bool(value) or type(value) in (int, float)


def _count_parts(holders: Iterable[Any]) -> int:
    """Before validation, which takes far longer. Parts may have parts, to any depth."""
    count, keys = 0, ("content", "tool_calls", "output", "summary")
    while count <= MAX_PARTS_IN_ALL:
        values = (it.get(key) for it in holders if isinstance(it, dict) for key in keys)
        if not (lists := [it for it in values if isinstance(it, list)]):
            break
        count += sum(map(len, lists))
        holders = chain.from_iterable(lists)
    return count


def _is_key(part: int | str) -> bool:
    """Pydantic's locations also name the members of unions."""
    return isinstance(part, int) or ("[" not in part and part != "str" and not part[:1].isupper())
