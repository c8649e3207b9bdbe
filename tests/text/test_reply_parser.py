"""However an answer is cut into pieces, it is sorted in the same way."""

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from tests.support.replies import parse_pieces
from warmkv.engine.frontend.reply_formats import HERMES, LLAMA3
from warmkv.engine.frontend.reply_parser import ReplyParser

FRAGMENTS = [
    *("<think>", "</think>", "<tool_call>", "</tool_call>", "</tool", "<"),
    *('{"name": "f", "arguments": ', '{"name":"g","parameters":', '{"arguments": {}, "name": "f"}'),
    *('{"a": "}"}', "{", "}", '"', "\\", ";", " ", "\n", "word"),
]


def parse(pieces, **options):
    parser = ReplyParser(tools={"f": None}, **options)
    return parse_pieces(parser, pieces)


@settings(max_examples=1500, deadline=None, derandomize=True, database=None)
@given(
    st.lists(st.sampled_from(FRAGMENTS), max_size=12),
    st.sampled_from([None, HERMES, LLAMA3]),
    st.booleans(),
    st.booleans(),
)
def test_streamed_equals_whole(fragments, tool_format, thinking, parallel):
    options = {"tool_format": tool_format, "thinking": thinking, "parallel_calls": parallel}
    text = "".join(fragments)
    assert parse([*text, ""], **options) == parse([text], **options)
    assert parse([*fragments, ""], **options) == parse([text], **options)


@pytest.mark.parametrize(
    "text",
    [
        "  plain, with <think> later \n",
        "<thin",
        "see \n<tool_call> is a tag",
        '<tool_call>{"name": "unknown", "arguments": {}}</tool_call>',
        '<tool_call>{"name": ["f"], "arguments": 3}</tool_call>',
        "<tool_call>{broken}</tool_call>",
    ],
)
def test_what_is_no_call_comes_through_unchanged(text):
    assert parse([*text, ""], tool_format=HERMES) == ("", text, [])


@pytest.mark.parametrize(
    ("tool_format", "text", "count"),
    [
        (HERMES, '<tool_call>{"arguments": {"a": 1}, "name": "f"}</tool_call>', 1),
        (HERMES, r'<tool_call>{"name": "f", "arguments": "{\"a\": 1}"}</tool_call>', 1),
        (HERMES, '<tool_call>{"name": "f", "arguments": {"a": 1}}' * 2, 2),
        (LLAMA3, '{"type": "function", "name": "f", "parameters": {"a": 1}}', 1),
        (LLAMA3, "; ".join(['{"name": "f", "parameters": {"a": 1}}'] * 2), 2),
    ],
)
def test_calls_are_found_as_models_really_write_them(tool_format, text, count):
    assert parse([*text, ""], tool_format=tool_format) == ("", "", [("f", '{"a": 1}')] * count)
