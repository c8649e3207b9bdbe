"""What the bodies of chat and text completions share. `SamplingParams` checks the ranges."""

from typing import Annotated, Any, ClassVar, Literal

from pydantic import ConfigDict, Field

from warmkv.deployments.api.requests import Options, Truncation
from warmkv.deployments.api.schemas import Body, Fields, Lenient, Parts, Salt, Tokens
from warmkv.engine.errors import RequestError
from warmkv.engine.scheduler.sampling_params import (
    MAX_ALLOWED_TOKENS,
    MAX_BAD_WORDS,
    MAX_LISTED_TOKENS,
    MAX_LOGPROBS,
    MAX_STOP_STRINGS,
    StructuredOutputsParams,
)

Alternatives = Annotated[int, Field(ge=0, le=MAX_LOGPROBS)]
Choices = Annotated[list[str], Field(fail_fast=True)]


class OpenAiBody(Body):
    unsupported: ClassVar[dict[str, Any]] = {
        "best_of": 1,
        "length_penalty": 1,
        "mirostat": 0,
        "modalities": ["text"],
        "repeat_penalty": 1,
        "typical_p": 1,
    } | dict.fromkeys(
        """audio chat_template documents function_call functions grammar json_schema
        logits_processors logprob_token_ids prompt_embeds repetition_detection
        return_tokens_as_token_ids structural_tag suffix use_beam_search verbosity watermarking
        web_search_options
        """.split()  # noqa: SIM905
    )
    empty_means_absent: ClassVar[frozenset[str]] = frozenset(
        """allowed_token_ids bad_words guided_choice guided_grammar guided_json guided_regex
        guided_whitespace_pattern prompt_logprobs reasoning_effort return_token_ids
        structured_outputs thinking_token_budget truncate_prompt_tokens
        """.split()  # noqa: SIM905
    )


class ContentPart(Fields):
    type: str
    text: str | None = None
    refusal: str | None = None


class JsonSchema(Fields):
    schema_: dict[str, Any] = Field({}, alias="schema")


class ResponseFormat(Fields):
    type: Literal["text", "json_object", "json_schema"]
    json_schema: JsonSchema | None = None


class StructuredOutputs(Fields):
    model_config = ConfigDict(extra="forbid")  # vLLM's other options would change the answer

    json_: str | dict[str, Any] | None = Field(None, alias="json")
    regex: str | None = None
    choice: Choices | None = None
    grammar: str | None = None
    json_object: bool | None = None
    whitespace_pattern: str | None = None
    disable_any_whitespace: bool = False
    disable_additional_properties: Literal[False] = Field(False, exclude=True)


class Prediction(Fields):
    type: Literal["content"] = "content"
    content: str | Parts[ContentPart]

    @property
    def text(self) -> str:
        parts = self.content
        return parts if isinstance(parts, str) else "".join(part.text or "" for part in parts)


class StreamOptions(Fields):
    include_usage: bool = False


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
    allowed_token_ids: Tokens = Field([], max_length=MAX_ALLOWED_TOKENS)
    bad_words: list[str] = Field([], max_length=MAX_BAD_WORDS)
    thinking_token_budget: int | None = None
    prompt_logprobs: Alternatives | None = None


class GenerationBody(OpenAiBody, Sampling):
    stream: bool = False
    stream_options: StreamOptions = StreamOptions()
    response_format: ResponseFormat | None = None
    structured_outputs: StructuredOutputs | None = None
    guided_json: str | dict[str, Any] | None = None
    guided_regex: str | None = None
    guided_choice: Choices | None = None
    guided_grammar: str | None = None
    guided_whitespace_pattern: str | None = None
    cache_salt: Salt | None = None
    prediction: Lenient[Prediction | None] = None
    priority: Lenient[int] = 0
    truncate_prompt_tokens: int | None = Field(None, ge=-1)
    truncation_side: Lenient[Literal["left", "right"]] = "left"
    return_token_ids: bool = False
    add_special_tokens: bool = False
    echo: bool = False

    def options(self, **sampling: Any) -> Options:
        given = self.model_dump(include=set(Sampling.model_fields), exclude_none=True)
        format_field, form = self._format()
        lengths = ("max_completion_tokens", "max_tokens", "min_tokens")
        asked = [(name, length) for name in lengths if (length := getattr(self, name, None))]
        truncation = None
        if self.truncate_prompt_tokens == 0:
            message = "truncate_prompt_tokens must be -1 or at least 1."
            raise RequestError(message, "truncate_prompt_tokens")
        if self.truncate_prompt_tokens:
            truncation = Truncation(self.truncate_prompt_tokens, self.truncation_side == "left")
        return Options(
            sampling=given | sampling | {"structured_outputs": form},
            promised_length=asked[0] if asked else None,
            format_field=format_field,
            cache_salt=self.cache_salt,
            prediction=self.prediction.text if self.prediction else None,
            priority=self.priority,
            truncation=truncation,
            add_special_tokens=self.add_special_tokens,
        )

    def _format(self) -> tuple[str, StructuredOutputsParams | None]:
        """The one field that asks for a form, and that form."""
        forms: dict[str, dict[str, Any]] = {
            f"guided_{kind}": {kind: value}
            for kind in ("json", "regex", "choice", "grammar")
            if (value := getattr(self, f"guided_{kind}")) is not None
        }
        if self.structured_outputs:
            forms["structured_outputs"] = self.structured_outputs.model_dump(by_alias=True)
        if (wanted := self.response_format) and wanted.type != "text":
            if wanted.type == "json_schema" and wanted.json_schema is None:
                raise RequestError("response_format.json_schema is missing.", "response_format")
            schema = wanted.json_schema if wanted.type == "json_schema" else None
            forms["response_format"] = {"json": schema.schema_ if schema else {"type": "object"}}
        if len(forms) > 1:
            raise RequestError(f"Give only one of {' and '.join(forms)}.", next(iter(forms)))
        for name, form in forms.items():
            spacing: dict[str, Any] = {"whitespace_pattern": self.guided_whitespace_pattern}
            return name, StructuredOutputsParams(**spacing | form)
        return "response_format", None
