"""Each family's calls and reasoning, as its models write them: parsed, enforced and sent back."""

import json
import re

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from transformers import AutoTokenizer

from tests.support.chat_model import END, save_chat_model
from tests.support.models import edit_config
from tests.support.replies import parse_pieces, reply_grammar
from warmkv.engine.frontend import reply_formats as formats
from warmkv.engine.frontend.answer import Answer
from warmkv.engine.frontend.chat_template import ChatTemplate
from warmkv.engine.frontend.reply_grammar import Calls, Reply, compile_reply
from warmkv.engine.frontend.reply_parser import ReplyParser
from warmkv.engine.frontend.tokenizer import MARKER, Tokenizer
from warmkv.engine.models.config import read_spec
from warmkv.engine.scheduler.request import Update
from warmkv.engine.scheduler.sampling_params import SamplingParams
from warmkv.engine.settings import EngineSettings

ITEM = {"type": "object", "properties": {"a": {"type": "string"}, "b": {"type": "null"}}}
SCHEMA = {
    "$defs": {"item": ITEM},
    "properties": {
        "city": {"type": "string"},
        "unit": {"enum": ["C", "F"]},
        "days": {"type": "integer"},
        "items": {"type": "array", "items": {"$ref": "#/$defs/item"}},
    },
    "required": ["city", "days"],
}
TOOLS = {"wx": SCHEMA, "wx2": None}
ARGUMENTS = {"city": '7 "é",\n{<', "unit": "C", "days": 3, "items": [{"a": "x:"}, {"b": None}]}
JSON, CITY, ITEMS = (
    json.dumps(ARGUMENTS, ensure_ascii=False),
    ARGUMENTS["city"],
    json.dumps(ARGUMENTS["items"]),
)
OBJECTS = f'{{"name": "wx", "arguments": {JSON}}}', '{"name": "wx2", "arguments": {}}'
PAIRS = [("city", CITY), ("unit", "C"), ("days", 3), ("items", ITEMS)]


def tagged(pattern):
    return "".join(pattern.format(*pair) for pair in PAIRS)


def quoted(q):
    return f"{{city:{q}{CITY}{q},unit:{q}C{q},days:3,items:[{{a:{q}x:{q}}},{{b:null}}]}}"


# A call of each tool, or of the first alone where a turn has only one.
WRITTEN = {
    formats.HERMES: "\n".join(f"<tool_call>\n{it}\n</tool_call>" for it in OBJECTS),
    formats.LLAMA3: OBJECTS[0].replace("arguments", "parameters"),
    formats.GRANITE3: f"<|tool_call|>[{', '.join(OBJECTS)}]",
    formats.MISTRAL_LIST: f"[TOOL_CALLS][{', '.join(OBJECTS)}]",
    formats.MISTRAL: f"[TOOL_CALLS]wx[ARGS]{JSON}[TOOL_CALLS]wx2[ARGS]{{}}",
    formats.QWEN_XML: "<tool_call>\n<function=wx>\n"
    + tagged("<parameter={}>\n{}\n</parameter>\n")
    + "</function>\n</tool_call>\n<tool_call>\n<function=wx2>\n</function>\n</tool_call>",
    formats.GLM: "<tool_call>wx"
    + tagged("<arg_key>{}</arg_key><arg_value>{}</arg_value>")
    + "</tool_call><tool_call>wx2</tool_call>",
    formats.GLM_IN_LINES: "<tool_call>wx\n"
    + tagged("<arg_key>{}</arg_key>\n<arg_value>{}</arg_value>\n")
    + "</tool_call>\n<tool_call>wx2\n</tool_call>",
    formats.GLM4: f"wx\n{JSON}<|assistant|>wx2\n{{}}",
    formats.GEMMA: "<|tool_call>call:wx"
    + quoted('<|"|>')
    + "<tool_call|><|tool_call>call:wx2{}<tool_call|>",
    formats.FUNCTION_GEMMA: f"<start_function_call>call:wx{quoted('<escape>')}<end_function_call>"
    "<start_function_call>call:wx2{}<end_function_call>",
    formats.HARMONY: f"<|channel|>commentary to=functions.wx <|constrain|>json<|message|>{JSON}",
}
ANALYSIS = "<|channel|>analysis<|message|>Hm.<|end|><|start|>assistant"
each_format = pytest.mark.parametrize("form", formats.TOOL_FORMATS, ids=lambda it: it.name)


def thoughts_of(form):
    return formats.CHANNELS if form is formats.HARMONY else formats.THINK


def parse(pieces, form, **options):
    parser = ReplyParser(
        **{"thoughts": thoughts_of(form), "tools": TOOLS} | options, tool_format=form
    )
    return parse_pieces(parser, pieces)


def expected_calls(form):
    return [("wx", JSON), ("wx2", "{}")][: 2 if form.separator else 1]


@pytest.fixture(scope="module", params=["as control tokens", "spelled out"])
def tokenizer(request, tmp_path_factory):
    folder = save_chat_model(tmp_path_factory.mktemp("model"))
    source = json.loads((folder / "tokenizer.json").read_text())
    source["normalizer"] = source["normalizer"]["normalizers"][1]  # no space after each marker
    (folder / "tokenizer.json").write_text(json.dumps(source))
    if request.param == "as control tokens":
        pretrained = AutoTokenizer.from_pretrained(folder)
        text = " ".join(it.markers for it in (*formats.TOOL_FORMATS, *formats.THOUGHTS))
        markers = {it for it in MARKER.findall(text) if not re.search("function[=>]|param", it)}
        pretrained.add_tokens(sorted(markers), special_tokens=True)
        pretrained.save_pretrained(folder)
        edit_config(folder, vocab_size=len(pretrained))
    return Tokenizer(read_spec(EngineSettings(model=str(folder))))


def template_of(tokenizer, source):
    return ChatTemplate(tokenizer, EngineSettings(chat_template=source))


def accepts(tokenizer, grammar, text):
    output = tokenizer.encode(text, add_special_tokens=False, limit=9999)
    try:
        return bool(tokenizer.grammars(grammar).allowed_tokens(output)[0] & 1 << END)
    except ValueError:
        return False


@each_format
def test_calls_are_parsed_from_tokens_and_are_what_the_grammar_allows(tokenizer, form):
    thoughts = thoughts_of(form)
    text = (ANALYSIS if thoughts.is_channel else "<think>Hm.</think>\n") + WRITTEN[form]
    markers = tokenizer.control_tokens(thoughts.markers + form.markers)
    answer = Answer(tokenizer, SamplingParams(), markers)
    tokens = tokenizer.encode(text, add_special_tokens=False, limit=9999)
    pieces = [answer.advance([Update("", 0, token)]).text for token in tokens]
    assert parse([*pieces, ""], form) == ("Hm.", "", expected_calls(form))

    grammar = reply_grammar(tokenizer, None, Calls(form, TOOLS, True), "optional", thoughts)
    assert accepts(tokenizer, grammar, text)
    for right, wrong in [("3", "3.5"), ("wx", "wy"), ("null", "1"), ("days", "nights")]:
        assert not accepts(tokenizer, grammar, text.replace(right, wrong))
    single = reply_grammar(tokenizer, None, Calls(form, TOOLS, False), "optional", thoughts)
    assert accepts(tokenizer, single, text) == (form.separator is None)


@each_format
def test_a_free_answer_is_any_text_but_its_calls_fit_their_schemas(tokenizer, form):
    thoughts = thoughts_of(form)
    calls = Calls(form, TOOLS, True)
    grammar = reply_grammar(tokenizer, None, calls, "optional", thoughts, is_free=True)
    thought = ANALYSIS if thoughts.is_channel else "<think>Hm.</think>"
    for start in ("", thought):
        for text in ("", "Plain\n<b>text</b>", '{"name": "Ada"}', "wx is a tool"):
            assert accepts(tokenizer, grammar, start + thoughts.answer_opener + text)
        lead = "Let me look.\n" if form.opener and not thoughts.is_channel else ""
        assert accepts(tokenizer, grammar, start + WRITTEN[form])
        assert accepts(tokenizer, grammar, start + lead + WRITTEN[form])
        for right, wrong in [("3", "3.5"), ("days", "nights")]:
            assert not accepts(
                tokenizer, grammar, start + lead + WRITTEN[form].replace(right, wrong)
            )


@pytest.mark.parametrize(
    ("form", "text", "is_allowed"),
    [
        (formats.LLAMA3, ' {"name":"wx","parameters":ARGUMENTS}', True),
        (formats.LLAMA3, '{"type": "function", "name": "wx", "parameters": ARGUMENTS}', True),
        (formats.LLAMA3, '<think></think>\n\n{"name": "wx", "parameters": ARGUMENTS}', True),
        (formats.LLAMA3, '{"name": "wx", "arguments": ARGUMENTS}', False),
        (formats.GLM4, "<think></think>\nwx\nARGUMENTS", True),
        (formats.GLM4, "wx ARGUMENTS", False),
        (formats.HARMONY, "<|channel|>final<|message|>to=functions.wx <|message|>ARGUMENTS", False),
    ],
)
def test_no_other_spelling_of_a_call_escapes_its_schema(tokenizer, form, text, is_allowed):
    calls = Calls(form, TOOLS, True)
    grammar = reply_grammar(tokenizer, None, calls, "optional", thoughts_of(form), is_free=True)
    right, wrong = (text.replace("ARGUMENTS", it) for it in (JSON, "{}"))
    assert parse([wrong], form)[2] == [("wx", "{}")]
    assert not accepts(tokenizer, grammar, wrong)
    assert accepts(tokenizer, grammar, right) == is_allowed


@pytest.mark.parametrize("form", [formats.LLAMA3, formats.GLM4], ids=lambda it: it.name)
def test_text_is_told_from_a_call_among_the_most_tools(tokenizer, form):
    tools = {f"tool_{n * 7919}_get": None for n in range(511)} | {"wx": SCHEMA}
    grammar = reply_grammar(tokenizer, None, Calls(form, tools, False), is_free=True)
    for text in (
        form.write([("wx", JSON)]),
        '{"a": [{"name": "wx"}]}',
        '{"name": "wx3"}',
        "wx is one",
    ):
        assert accepts(tokenizer, grammar, text)


def needing(key, kind):
    return {"properties": {key: {"type": kind}}, "required": [key]}


@pytest.mark.parametrize("form", [formats.QWEN_XML, formats.GLM], ids=lambda it: it.name)
@pytest.mark.parametrize(
    ("schema", "right", "wrong"),
    [
        ({"$ref": "#/$defs/a", "$defs": {"a": needing("a", "string")}}, [{"a": "1"}], [{}]),
        (
            {"anyOf": [needing("a", "string"), needing("b", "integer")]},
            [{"a": "1"}, {"b": 1}],
            [{}, {"b": "x"}, {"a": "1", "b": 1}],
        ),
        (
            {"allOf": [needing("a", "string"), needing("b", "integer")]},
            [{"a": "1", "b": 1}],
            [{"a": "1"}],
        ),
        (
            needing("ab", "integer") | {"additionalProperties": {"type": "string"}},
            [{"ab": 1}, {"ab": 1, "a": "2", "abc": "x"}],
            [{"ab": "x"}, {"a": "x"}],
        ),
        ({"type": "object"}, [{}, {"a b": "x y", "c": 1}], []),
        ({"properties": {}}, [{}], [{"a": 1}]),
    ],
)
def test_tagged_arguments_follow_the_whole_schema(tokenizer, form, schema, right, wrong):
    syntax, tools = form.arguments, {"f": schema}
    grammar = reply_grammar(tokenizer, None, Calls(form, tools, False))

    def written(arguments):
        tags = (
            f"{syntax.key_opener}{key}{syntax.key_closer}{syntax.padding}{value}"
            f"{syntax.padding}{syntax.value_closer}{syntax.gap}"
            for key, value in arguments.items()
        )
        return form.write([("f", "".join(tags))])

    for arguments in right:
        assert accepts(tokenizer, grammar, written(arguments))
        assert parse([written(arguments)], form, tools=tools)[2] == [("f", json.dumps(arguments))]
    assert not any(accepts(tokenizer, grammar, written(it)) for it in wrong)


def test_a_schema_with_endless_shapes_is_followed_in_part_and_says_so(tokenizer):
    either = [{"anyOf": [needing(f"{it}{n}", "null") for it in "ab"]} for n in range(40)]
    calls = Calls(formats.GLM, {"f": {"allOf": either, "$ref": "#"}}, False)
    assert "allOf" in compile_reply(tokenizer, Reply(calls=calls)).unenforced


@each_format
def test_a_call_that_is_cut_anywhere_gives_the_beginning_of_its_arguments(form):
    text = WRITTEN[form]
    for length in range(len(text) + 1):
        whole = parse([text[:length]], form)
        assert parse([*text[:length], ""], form) == whole
        for (name, arguments), expected in zip(whole[2], expected_calls(form), strict=False):
            # The beginning of a closer is text, if nothing follows it.
            assert name == expected[0]
            assert expected[1].startswith(re.sub(r'(\\n)?(<[/|a-z_\\"]*)?$', "", arguments))


@each_format
@settings(max_examples=150, deadline=None, derandomize=True, database=None)
@given(st.data())
def test_streamed_equals_whole_for_any_mixture_of_a_formats_parts(form, data):
    parts = re.split(r"(<[^<>]*>|\[[A-Z_]+\]|[{}\n])", ANALYSIS + WRITTEN[form])
    drawn = data.draw(
        st.lists(st.tuples(st.integers(0, len(parts)), st.integers(1, 12)), max_size=5)
    )
    text = "".join("".join(parts[start : start + length]) for start, length in drawn)
    assert parse([*text, ""], form) == parse([text], form)


@pytest.mark.parametrize(
    ("form", "text"),
    [
        (formats.MISTRAL, '[TOOL_CALLS]wx[CALL_ID]a1b2c3d4e[ARGS]{"days": 1}'),
        (
            formats.MISTRAL_LIST,
            '[TOOL_CALLS] [{"name": "wx", "arguments": {"days": 1}, "id": "a"}]',
        ),
        (formats.GRANITE3, '<tool_call>[{"arguments": {"days": 1}, "name": "wx"}]'),
        (formats.QWEN_XML, "<tool_call><function=wx><parameter=days>1</parameter></function>"),
        (formats.HARMONY, ' to=functions.wx<|channel|>commentary json<|message|>{"days": 1}'),
        (formats.HARMONY, '<|channel|>analysis to=functions.wx code<|message|>{"days": 1}'),
    ],
)
def test_other_spellings_of_a_call(form, text):
    assert parse([*text, ""], form) == ("", "", [("wx", '{"days": 1}')])


@pytest.mark.parametrize(
    ("schema", "text", "value"),
    [
        ({"type": "string"}, "12", "12"),
        ({"type": "boolean"}, "True", True),
        ({"type": "number"}, "NaN", "NaN"),
        ({"anyOf": [{"type": "string"}, {"type": "null"}]}, "12", "12"),
        ({"type": ["string", "null"]}, "null", None),
        ({}, "[1]", [1]),
        ({}, " two words", " two words"),
    ],
)
def test_a_tagged_value_gets_the_type_of_its_schema(schema, text, value):
    call = f"<tool_call>f<arg_key>k</arg_key><arg_value>{text}</arg_value></tool_call>"
    [(_, arguments)] = parse([call], formats.GLM, tools={"f": {"properties": {"k": schema}}})[2]
    assert json.loads(arguments) == {"k": value}


@pytest.mark.parametrize(
    ("sign", "text"),
    [
        ("<|channel|>analysis", f"{ANALYSIS}<|channel|>final<|message|>Yes."),
        ("[THINK]", "[THINK]Hm.[/THINK]Yes."),
        ("<|channel>thought", "<|channel>thought\nHm.\n<channel|>Yes."),
        ("<think> <response>", "<think>Hm.</think><response>Yes.</response>"),
    ],
)
def test_reasoning_in_each_familys_own_markers(tokenizer, sign, text):
    thoughts = formats.recognize(formats.THOUGHTS, sign)
    assert parse([*text, ""], None, thoughts=thoughts) == ("Hm.", "Yes.", [])
    grammar = reply_grammar(tokenizer, {"const": 1}, None, "optional", thoughts)
    assert accepts(tokenizer, grammar, re.sub(r"(<response>)?Yes.*", "1", text))


TURNS = "{% for m in messages %}"
TURNS += "[{{ m.role }}{{ m.metadata }}{{ m.tool_call_id }}]{{ m.content }}"
CALLS = "{% for c in m.tool_calls %}({{ c.id }} {{ c.function.name }}){% endfor %}"


@pytest.mark.parametrize(
    ("signs", "calls", "expected"),
    [
        (
            "<|tool_call|> JSON list",
            "",
            '[assistant]<|tool_call|>[{"name": "wx", "arguments": {"a": 1}}][toolcall_1]4',
        ),
        ("[TOOL_CALLS] [ARGS]", CALLS, r"[assistant](ID wx)[toolID]4"),
        ("<|observation|> metadata", "", '[assistantwx]{"a": 1}[observationcall_1]4'),
        (
            "<|channel|>analysis <|channel|>commentary functions.",
            CALLS,
            "[assistant](call_1 wx)[toolcall_1]4",
        ),
    ],
)
def test_a_call_and_its_result_reach_each_template_as_it_wants_them(
    tokenizer, signs, calls, expected
):
    template = template_of(tokenizer, f"{{# {signs} #}}{TURNS}{calls}{{% endfor %}}")
    call = {"id": "call_1", "function": {"name": "wx", "arguments": '{"a": 1}'}}
    answer = {"role": "assistant", "reasoning_content": "Hm.", "tool_calls": [call]}
    prompt = template.render([answer, {"role": "tool", "tool_call_id": "call_1", "content": "4"}])
    assert re.sub(r"\((\w{9}) wx\)\[tool\1\]", "(ID wx)[toolID]", prompt) == expected
    assert call["id"] == "call_1"
