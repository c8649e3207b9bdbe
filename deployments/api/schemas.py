"""The bodies of requests. `SamplingParams` checks the ranges of what it is given."""

from typing import Annotated, Any, Literal, TypeVar

from pydantic import BaseModel, Field, StrictInt, ValidationError, model_validator
from pydantic_core import from_json

from warmkv.deployments.api.errors import ApiError
from warmkv.deployments.api.settings import MAX_STREAMS_PER_REQUEST
from warmkv.engine.errors import RequestError
from warmkv.engine.scheduler.sampling_params import (
    MAX_LISTED_TOKENS,
    MAX_LOGPROBS,
    MAX_STOP_STRINGS,
)

MAX_BODY_BYTES = 8 * 2**20
MAX_MESSAGES = 4096
MAX_PARTS = 512  # of one message's content; also its tool calls, and a request's tools
MAX_SALT_CHARS = 1024

# Other servers' fields that would change the answer, each with the value that does not.
UNSUPPORTED: dict[str, Any] = {
    "best_of": 1,
    "include_reasoning": True,
    "length_penalty": 1,
    "mirostat": 0,
    "modalities": ["text"],
    "repeat_penalty": 1,
    "typical_p": 1,
} | dict.fromkeys(
    """allowed_token_ids audio bad_words chat_template documents function_call functions grammar
    guided_choice guided_grammar guided_json guided_regex guided_whitespace_pattern json_schema
    logits_processors logprob_token_ids prompt_embeds prompt_logprobs reasoning_effort
    repetition_detection return_token_ids return_tokens_as_token_ids structural_tag
    structured_outputs suffix thinking_token_budget truncate_prompt_tokens use_beam_search verbosity
    watermarking web_search_options
    """.split()  # noqa: SIM905
)

T = TypeVar("T")
B = TypeVar("B", bound="Body")

# Without `fail_fast`, a list of a million bad entries would make a million errors.
Tokens = Annotated[list[StrictInt], Field(fail_fast=True)]
Parts = Annotated[list[T], Field(max_length=MAX_PARTS, fail_fast=True)]
Prompts = Annotated[list[T], Field(max_length=MAX_STREAMS_PER_REQUEST, fail_fast=True)]


class Fields(BaseModel):
    @model_validator(mode="before")
    @classmethod
    def _null_means_absent(cls, data: Any) -> Any:
        if isinstance(data, dict) and None in data.values():
            return {name: value for name, value in data.items() if value is not None}
        return data


class ContentPart(Fields):
    type: str
    text: str | None = None
    refusal: str | None = None


class FunctionCall(Fields):
    name: str
    arguments: str | dict[str, Any] = ""


class ToolCall(Fields):
    id: str | None = None
    type: Literal["function"] = "function"
    function: FunctionCall


class Message(Fields):
    role: Literal["system", "developer", "user", "assistant", "tool"]
    content: str | Parts[ContentPart] | None = None
    name: str | None = None
    refusal: str | None = None
    reasoning_content: str | None = None
    tool_calls: Parts[ToolCall] | None = None
    tool_call_id: str | None = None


class Function(Fields):
    name: str = Field(pattern=r"^[A-Za-z0-9_.:/-]{1,128}$")
    description: str | None = None
    parameters: dict[str, Any] | None = None


class Tool(Fields):
    type: Literal["function"] = "function"
    function: Function


class JsonSchema(Fields):
    schema_: dict[str, Any] = Field({}, alias="schema")


class ResponseFormat(Fields):
    type: Literal["text", "json_object", "json_schema"]
    json_schema: JsonSchema | None = None


class Prediction(Fields):
    type: Literal["content"] = "content"
    content: str | Parts[ContentPart]

    @property
    def text(self) -> str:
        parts = self.content
        return parts if isinstance(parts, str) else "".join(part.text or "" for part in parts)


class StreamOptions(Fields):
    include_usage: bool = False


class Body(Fields):
    model: str | None = None


class Sampling(Fields):
    """The fields that pass to `SamplingParams` as they are."""

    n: int = 1
    temperature: float | None = None
    top_p: float | None = None
    top_k: int | None = None
    min_p: float | None = None
    seed: int | None = None
    min_tokens: int = 0
    stop: str | Annotated[list[str], Field(max_length=MAX_STOP_STRINGS)] | None = None
    stop_token_ids: Tokens = Field([], max_length=MAX_LISTED_TOKENS)
    include_stop_str_in_output: bool = False
    ignore_eos: bool = False
    skip_special_tokens: bool = True
    presence_penalty: float = 0
    frequency_penalty: float = 0
    repetition_penalty: float | None = None
    logit_bias: dict[int, float] = Field({}, max_length=MAX_LISTED_TOKENS, fail_fast=True)


class GenerationBody(Body, Sampling):
    stream: bool = False
    stream_options: StreamOptions = StreamOptions()
    response_format: ResponseFormat | None = None
    cache_salt: str | None = Field(None, max_length=MAX_SALT_CHARS)
    prediction: Prediction | None = None
    echo: bool = False


class Conversation(Fields):
    messages: list[Message] = Field(min_length=1, max_length=MAX_MESSAGES, fail_fast=True)
    tools: Parts[Tool] = []
    add_generation_prompt: bool = True
    continue_final_message: bool = False
    chat_template_kwargs: dict[str, Any] = {}


class ChatBody(GenerationBody, Conversation):
    max_completion_tokens: int | None = Field(None, ge=1)
    max_tokens: int | None = Field(None, ge=1)
    logprobs: bool = False
    top_logprobs: int = Field(0, ge=0, le=MAX_LOGPROBS)
    tool_choice: Literal["none", "auto", "required"] | Tool = "auto"
    parallel_tool_calls: bool = True
    add_special_tokens: bool = False  # a template writes its own


class CompletionBody(GenerationBody):
    prompt: Annotated[
        str | Tokens | Prompts[str] | Prompts[Tokens], Field(union_mode="left_to_right")
    ]
    max_tokens: int | None = Field(None, ge=0)
    logprobs: int | None = Field(None, ge=0, le=MAX_LOGPROBS)
    add_special_tokens: bool = True


class TokenizeBody(Body, Conversation):
    messages: list[Message] = Field([], max_length=MAX_MESSAGES, fail_fast=True)
    prompt: str | None = None
    add_special_tokens: bool | None = None


class DetokenizeBody(Body):
    tokens: Tokens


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
    for name in UNSUPPORTED.keys() & data.keys():
        value, harmless = data[name], UNSUPPORTED[name]
        # Null and empty ask for nothing, nor does false, unless it turns a default off.
        asks = value or type(value) in (int, float) or (value is False and harmless is True)
        if asks and value != harmless:
            raise RequestError(f"{name} is not supported.", name)
    try:
        return kind.model_validate(data)
    except ValidationError as invalid:
        # Each member of a union reports, and the one that came furthest is the one that was meant.
        errors = invalid.errors(include_url=False, include_input=False)
        same_field = [error for error in errors if error["loc"][0] == errors[0]["loc"][0]]
        error = max(same_field, key=lambda e: (e["type"] == "too_long", len(e["loc"])))
        path = ".".join(str(part) for part in error["loc"] if _is_key(part))
        raise RequestError(f"{path}: {error['msg']}.", str(error["loc"][0])) from None


def _is_key(part: int | str) -> bool:
    """Pydantic's locations also name the members of unions."""
    return isinstance(part, int) or ("[" not in part and part != "str")
