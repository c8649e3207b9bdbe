"""What a grammar cannot enforce is named, and checked once the answer is whole."""

import json
from contextlib import nullcontext
from decimal import Decimal
from enum import StrEnum
from pathlib import Path

import openai
import pydantic
import pytest

from tests.support.api import user
from warmkv.deployments.api import schemas
from warmkv.deployments.api.protocols.anthropic_body import CountTokensBody
from warmkv.engine.errors import RequestError
from warmkv.engine.frontend import schema_check
from warmkv.engine.frontend.schema_check import schema_violation
from warmkv.engine.frontend.schema_relaxation import check_width, relax

DECIMAL = r"^(?!^[-+.]*$)[+-]?0*\d*\.?\d*$"  # as pydantic 2.12 writes it


class Colour(StrEnum):
    RED = "red"


class Order(pydantic.BaseModel):
    tags: set[int]
    file: Path
    price: Decimal
    stock: dict[Colour, int]


def asking_for(schema, **fields):
    form = {"type": "json_schema", "json_schema": {"name": "s", "schema": schema, "strict": True}}
    return {"messages": user("Hi"), "response_format": form, **fields}


def test_the_sdks_parse_takes_a_set_a_path_a_decimal_and_a_keyed_dict(scripted):
    scripted.say('{"tags": [1, 2], "file": "a/b", "price": "1.5", "stock": {"red": 1}}')
    raw = scripted.client.chat.completions.with_raw_response.parse(
        model=scripted.model, messages=user("Hi"), response_format=Order
    )
    assert {"format", "uniqueItems"} <= set(raw.headers["x-warmkv-unenforced"].split(", "))
    assert raw.parse().choices[0].message.parsed.stock == {Colour.RED: 1}


def test_an_answer_that_breaks_an_unenforced_keyword_fails_by_its_name(scripted):
    scripted.say('{"tags": [1, 1]}')
    fields = asking_for({"properties": {"tags": {"uniqueItems": True}}})
    with pytest.raises(openai.UnprocessableEntityError, match=r"'uniqueItems' at \$\.tags"):
        scripted.chat(**fields)
    with pytest.raises(openai.APIError, match="uniqueItems"):
        list(scripted.chat(stream=True, **fields))
    assert scripted.chat(max_tokens=3, **fields).choices[0].finish_reason == "length"
    assert scripted.chat(stop="]", **fields).choices[0].finish_reason == "stop"


def test_the_rest_is_enforced(tiny):
    schema = {"type": "array", "items": {"enum": [7]}, "minItems": 1, "maxItems": 1, "not": False}
    status, headers, text = tiny.fetch(
        "/v1/chat/completions", asking_for(schema, logit_bias={4: -100})
    )
    assert (status, headers["x-warmkv-unenforced"]) == (200, "not")
    assert json.loads(text)["choices"][0]["message"]["content"] == "[7]"


def test_an_object_with_the_most_optional_properties_works(tiny):
    schema = {"properties": {f"p{n}": {"const": n} for n in range(1000)}, "type": "object"}
    fields = asking_for(schema | {"additionalProperties": False}, seed=1, max_tokens=60)
    text = tiny.chat(logit_bias={4: -100, 8 + ord("}"): -100}, **fields).choices[0].message.content
    assert text.startswith('{"p')


@pytest.mark.parametrize(
    ("schema", "relaxed", "named"),
    [
        ({"pattern": DECIMAL}, {"pattern": r"^(?:)[+-]?0*\d*\.?\d*$"}, {"pattern"}),
        ({"pattern": r"\bword"}, {}, {"pattern"}),
        ({"pattern": r"\(?!a[(?=]"}, {"pattern": r"\(?!a[(?=]"}, set()),
        ({"format": "date", "uniqueItems": False}, {"format": "date"}, set()),
        ({"properties": {"not": {"const": {"not": 1}}}}, None, set()),
        (
            {"patternProperties": {"a": {}, "ab": {}}, "additionalProperties": False},
            {},
            {"patternProperties"},
        ),
        (
            {"propertyNames": {"enum": ["a"]}, "additionalProperties": {"type": "null"}},
            {"properties": {"a": {"type": "null"}}, "additionalProperties": False},
            set(),
        ),
    ],
)
def test_only_what_cannot_be_enforced_is_taken_out(schema, relaxed, named):
    unenforced = set()
    assert relax(schema, unenforced, keeps_one_of=True) == (schema if relaxed is None else relaxed)
    assert unenforced == named


@pytest.mark.parametrize(
    ("options", "named"),
    [
        ([{"type": "number"}, {"type": "integer"}], "not, oneOf"),
        ([{"type": "null"}, {"type": "array"}], "not"),
    ],
)
def test_one_of_is_named_only_if_its_options_overlap(scripted, options, named):
    body = asking_for({"oneOf": options, "not": False}, max_tokens=1)
    assert scripted.fetch("/v1/chat/completions", body)[1]["x-warmkv-unenforced"] == named


def test_a_check_fetches_nothing_and_has_a_deadline(monkeypatch):
    assert "could not be checked" in schema_violation("1", {"not": {"$ref": "file:///schema.json"}})
    monkeypatch.setattr(schema_check, "MAX_CHECK_S", 0.05)
    doubling = {str(n): {"allOf": [{"$ref": f"#/$defs/{n + 1}"}] * 2} for n in range(40)}
    dialect = {"$schema": "https://json-schema.org/draft/2020-12/schema"}
    endless = [
        ("1", {"$defs": doubling | {"40": {}}, "$ref": "#/$defs/0", **dialect}),
        (json.dumps("a" * 99 + "!"), {"pattern": "^(a|aa)+$"}),
        (json.dumps({"a" * 99 + "!": 1}), {"patternProperties": {"^(a|aa)+$": {}}}),
    ]
    assert all("took too long" in schema_violation(*case) for case in endless)


@pytest.mark.parametrize(
    ("schema", "right", "wrong"),
    [
        ({"multipleOf": 0.01}, 0.07, 0.075),
        ({"items": [{"type": "integer"}], "additionalItems": {"type": "null"}}, [1, None], [1, 1]),
        ({"items": [{"type": "integer"}]}, [1, "a"], ["a"]),
        ({"minimum": 0, "exclusiveMinimum": True}, 0.5, 0),
        ({"maximum": 5, "exclusiveMaximum": True}, 4, 5),
        ({"maximum": 5, "exclusiveMaximum": False}, 5, 6),
        ({"exclusiveMinimum": 0}, 1, 0),
        ({"dependencies": {"a": ["b"]}}, {"a": 1, "b": 1}, {"a": 1}),
        ({"pattern": "^a[^]*$"}, "a\nb", "b"),
    ],
)
def test_a_check_reads_each_draft_as_it_was_meant(schema, right, wrong):
    assert schema_violation(json.dumps(right), schema) is None
    assert "breaks" in schema_violation(json.dumps(wrong), schema)


def test_an_unenforced_format_alone_causes_no_check(scripted):
    scripted.say("1")  # no real fleet would, so only a check could object
    body = asking_for({"type": "string", "format": "path"})
    status, headers, _ = scripted.fetch("/v1/chat/completions", body)
    assert (status, headers["x-warmkv-unenforced"]) == (200, "format")


def test_nested_keyed_dictionaries_are_spelled_out_only_as_far_as_they_stay_small():
    schema, unenforced = {"type": "null"}, set()
    for _ in range(5):
        schema = {"propertyNames": {"enum": list("abcdefghij")}, "additionalProperties": schema}
    assert len(json.dumps(relax(schema, unenforced, keeps_one_of=True))) < 2**17
    assert unenforced == {"propertyNames"}


def wide(prefix, **first):
    """600 optional properties, after some required ones."""
    properties = {key: {"const": it} for key, it in first.items()}
    return {
        "properties": properties | {f"{prefix}{n}": {} for n in range(600)},
        "required": [*first],
    }


@pytest.mark.parametrize(
    ("schema", "is_refused"),
    [
        ({"allOf": [wide("a"), wide("b")]}, True),
        ({"allOf": [wide("a"), wide("a")]}, False),
        (wide("a") | {"$ref": "#/$defs/b", "$defs": {"b": wide("b")}}, True),
        ({"anyOf": [wide("a"), wide("b")]}, True),
        ({"oneOf": [wide("a", kind=1), wide("b", kind=1)]}, True),
        ({"oneOf": [wide("a", kind=1), wide("b", kind=2)]}, False),
        ({"properties": {"a": wide("a"), "b": wide("b")}}, False),
    ],
)
def test_optional_properties_add_up_where_the_parser_meets_them_together(schema, is_refused):
    with pytest.raises(RequestError, match="1200 optional") if is_refused else nullcontext():
        check_width(schema)


@pytest.mark.parametrize(
    ("path", "fields"),
    [
        ("chat/completions", asking_for({"maximum": 7})),
        ("responses", {"tools": [{"type": "function", "name": "f", "parameters": {"maximum": 7}}]}),
        ("responses", {"text": {"format": {"type": "text", "schema": {"maximum": 7}}}}),
    ],
)
def test_a_number_beyond_floats_in_a_schema_is_refused(scripted, path, fields):
    body = json.dumps({"input": "Hi", **fields}).replace("7", "1e999").encode()
    assert scripted.post(f"/v1/{path}", body)[0] == 400


def test_parts_are_counted_at_any_depth_and_in_the_system_prompt():
    block = {"type": "text", "text": ""}
    nested = [{"type": "tool_result", "content": [block] * 511}] * 32
    for _ in range(3):
        nested = [{"type": "tool_result", "content": nested}]
    body = {"system": [block] * 5, "messages": [{"role": "user", "content": nested}]}
    with pytest.raises(RequestError, match="16392 parts"):
        schemas.validate(CountTokensBody, body)
