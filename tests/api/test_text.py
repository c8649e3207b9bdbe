"""Prompts become the ids that transformers gives, and tokens the text that it gives."""

import pytest
from transformers import AutoTokenizer

from tests.support.api import LLAMA3_TEMPLATE, WEATHER, chat_both_ways, serve_api, user
from tests.support.chat_model import CONTEXT, END, SECOND_END, START
from tests.support.models import SMOL
from warmkv.deployments.api.settings import ApiSettings
from warmkv.engine.errors import StartupError
from warmkv.engine.scheduler.request import TokenLimits

CALL = {
    "id": "call_1",
    "type": "function",
    "function": {"name": "weather", "arguments": '{"city": "Oslo"}'},
}


def prompt_text(api):
    return api.tokenizer.decode(api.fleet.requests[-1].prompt)


def test_characters_split_over_tokens_survive_a_cut_at_any_token(scripted):
    tokens = scripted.say("a🦙 ᚠ\u2028é")[:-1]
    assert any(scripted.tokenizer.label(token).startswith("bytes:") for token in tokens)
    for length in range(1, len(tokens) + 1):
        expected = scripted.tokenizer.pretrained.decode(tokens[:length])
        assert chat_both_ways(scripted, "Hi", max_tokens=length) == ("", expected, [], "length")


def test_continued_code_keeps_its_leading_spaces(tiny, chat_model):
    two_spaces = AutoTokenizer.from_pretrained(chat_model).convert_tokens_to_ids("▁▁")
    forced = {"max_tokens": 2, "logit_bias": {two_spaces: 100}}
    assert tiny.complete("def f():\n", **forced).choices[0].text == "    "
    chunks = tiny.complete("def f():\n", stream=True, **forced)
    assert "".join(chunk.choices[0].text for chunk in chunks) == "    "


@pytest.mark.parametrize(
    ("stop", "expected"),
    [
        (["ne tw"], "o"),  # across tokens
        (["three", "wo thr"], "one t"),  # overlapping, and completed by the same token
        (["two three five"], "one two three four"),  # nearly matched
        (["four five"], "one two three four"),  # still nearly matched at the end
        ("one", ""),
    ],
)
def test_stop_strings_cut_at_the_earliest_and_lose_nothing(scripted, stop, expected):
    scripted.say("one two three four")
    assert chat_both_ways(scripted, "Hi", stop=stop) == ("", expected, [], "stop")


def test_a_stop_string_ends_the_request_at_its_token_and_never_reaches_the_engine(scripted):
    scripted.say("one two" + " three" * 500)
    response = scripted.complete("Hi", stop="two", max_tokens=1000)
    assert response.usage.completion_tokens == 2
    assert scripted.fleet.open_streams == 0
    assert scripted.fleet.requests[0].params.stop is None


def test_stop_strings_wait_for_min_tokens_and_can_be_kept(scripted):
    scripted.say("a, b, c, d")
    extras = {"min_tokens": 2, "include_stop_str_in_output": True}
    assert scripted.complete("Hi", stop=",", extra_body=extras).choices[0].text == "a, b,"


def test_special_tokens_are_hidden_unless_asked_for(scripted):
    scripted.say("a<|im_start|>b")
    assert scripted.complete("Hi").choices[0].text == "ab"
    shown = scripted.complete("Hi", extra_body={"skip_special_tokens": False})
    assert shown.choices[0].text == "a<|im_start|>b"


@pytest.mark.parametrize("token", [END, SECOND_END])
def test_every_end_token_stops_and_ignore_eos_covers_them_all(tiny, token):
    forced = {"logit_bias": {token: 100}, "max_tokens": 5}
    stopped = tiny.complete("Hi", **forced)
    assert (stopped.choices[0].finish_reason, stopped.usage.completion_tokens) == ("stop", 1)
    assert stopped.choices[0].text == ""
    ignored = tiny.complete("Hi", extra_body={"ignore_eos": True}, **forced)
    assert (ignored.choices[0].finish_reason, ignored.usage.completion_tokens) == ("length", 5)
    delayed = tiny.complete("Hi", extra_body={"min_tokens": 3}, **forced)
    assert delayed.usage.completion_tokens == 4


def test_a_chat_without_max_tokens_runs_to_the_context_limit(tiny):
    response = tiny.chat("x" * (CONTEXT - 60), extra_body={"ignore_eos": True})
    assert response.choices[0].finish_reason == "length"
    assert response.usage.total_tokens == CONTEXT


def test_a_template_that_writes_the_start_token_gets_no_second_one(serve_tiny, chat_model):
    reference = AutoTokenizer.from_pretrained(chat_model)
    with serve_tiny(chat_template=LLAMA3_TEMPLATE) as api:
        api.fleet.script = [END]
        api.chat("Hi")
        api.complete("Hi")
        chat, completion = (request.prompt.tolist() for request in api.fleet.requests)
    expected = reference.apply_chat_template(
        user("Hi"), chat_template=LLAMA3_TEMPLATE, add_generation_prompt=True, return_dict=False
    )
    assert chat == expected
    assert completion == reference.encode("Hi")
    assert chat.count(START) == completion.count(START) == 1


def test_a_request_can_turn_special_tokens_and_the_generation_prompt_on_or_off(serve_tiny):
    with serve_tiny(chat_template=LLAMA3_TEMPLATE) as api:
        api.fleet.script = [END]
        api.chat("Hi", extra_body={"add_special_tokens": True})
        api.complete("Hi", extra_body={"add_special_tokens": False})
        assert [request.prompt.count(START) for request in api.fleet.requests] == [2, 0]
    with serve_tiny() as api:
        api.fleet.script = [END]
        api.chat("Hi")
        api.chat("Hi", extra_body={"add_generation_prompt": False})
        assert [request.prompt.count(START) for request in api.fleet.requests] == [2, 1]


def test_no_turn_is_lost_whatever_form_its_content_has(smol_spec):
    parts = [{"type": "text", "text": "one"}, {"type": "text", "text": "two"}]
    sent = [
        {"role": "developer", "content": "Be brief."},
        {"role": "user", "content": parts},
        {"role": "assistant", "content": None, "tool_calls": [CALL]},
        {"role": "tool", "tool_call_id": "call_1", "content": []},
        {"role": "user", "content": ""},
    ]
    meant = zip(
        ["system", "user", "assistant", "tool", "user"],
        ["Be brief.", "one\ntwo", "", "", ""],
        strict=True,
    )
    expected = AutoTokenizer.from_pretrained(SMOL).apply_chat_template(
        [{"role": role, "content": content} for role, content in meant],
        add_generation_prompt=True,
        return_dict=False,
    )
    with serve_api(ApiSettings(model=SMOL), smol_spec, TokenLimits(49152, 8192)) as api:
        api.fleet.script = [2]
        api.chat(sent)
        assert api.fleet.requests[0].prompt.tolist() == expected
        assert api.post("/tokenize", {"messages": sent})[1]["tokens"] == expected


@pytest.mark.parametrize(
    ("arguments", "rendered"),
    [('{"city":"Oslo"}', '{"city": "Oslo"}'), ("", "{}"), ('{"ci', r'"{\"ci"')],
)
def test_arguments_that_come_back_are_decoded_once(scripted, arguments, rendered):
    call = CALL | {"function": {"name": "weather", "arguments": arguments}}
    scripted.chat([{"role": "assistant", "tool_calls": [call]}], tools=[WEATHER])
    assert f'"arguments": {rendered}}}\n</tool_call>' in prompt_text(scripted)


def test_template_variables_and_a_continued_message_reach_the_template(scripted):
    scripted.chat("Hi", extra_body={"chat_template_kwargs": {"prefill": "Well,"}})
    assert prompt_text(scripted).endswith("assistant\nWell,")
    begun = [*user("Hi"), {"role": "assistant", "content": "Once upon"}]
    scripted.chat(begun, extra_body={"continue_final_message": True})
    assert prompt_text(scripted).endswith("assistant\nOnce upon")


def test_a_template_file_saved_on_windows_gives_the_same_prompt(serve_tiny, tmp_path):
    source = "{% for m in messages %}\n{{ m.content }}\n{% endfor %}"
    (tmp_path / "chat.jinja").write_text(source, "utf-8-sig", newline="\r\n")
    results = []
    for template in (source, str(tmp_path / "chat.jinja")):
        with serve_tiny(chat_template=template) as api:
            results.append(api.post("/tokenize", {"messages": user("Hi")}))
    assert results[0] == results[1]
    assert results[0][0] == 200


@pytest.mark.parametrize(
    ("template", "cause"), [("missing.jinja", "No such file"), ("{% for %}", "not valid Jinja")]
)
def test_a_bad_template_stops_the_start(serve_tiny, template, cause):
    with pytest.raises(StartupError, match=cause), serve_tiny(chat_template=template):
        pass


def test_tokenize_and_detokenize_are_inverses_even_beyond_the_context(scripted):
    text = "naïve 🦙 <|im_end|>" * 2000
    _, tokenized = scripted.post("/tokenize", {"prompt": text})
    assert tokenized["tokens"] == scripted.tokenizer.pretrained.encode(text)
    assert tokenized["count"] == len(tokenized["tokens"]) > tokenized["max_model_len"] == 8192
    assert scripted.post("/detokenize", {"tokens": tokenized["tokens"]}) == (200, {"prompt": text})
