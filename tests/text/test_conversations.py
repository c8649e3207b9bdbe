"""What users and tools write stays text, and any order of turns reaches any template."""

import json

import pytest
import tokenizers
from hypothesis import given, settings
from hypothesis import strategies as st

from tests.support.api import user
from tests.support.chat_model import save_chat_model
from tests.support.models import SMOL
from warmkv.engine.frontend.chat_template import ChatTemplate
from warmkv.engine.frontend.tokenizer import Tokenizer
from warmkv.engine.models.config import read_spec
from warmkv.engine.settings import EngineSettings

TURNS = "{% for m in messages %}<|im_start|>{{ m.content }}<|im_end|>{% endfor %}"


@pytest.fixture(scope="module", params=["byte-level", "SentencePiece"])
def tokenizer(request, tmp_path_factory):
    is_smol = request.param == "byte-level"
    model = SMOL if is_smol else save_chat_model(tmp_path_factory.mktemp("model"))
    return Tokenizer(read_spec(EngineSettings(model=str(model))))


@pytest.fixture(scope="module")
def plain(tokenizer):
    """The same tokenizer, but without its added tokens."""
    source = json.loads(tokenizer.pretrained.backend_tokenizer.to_str())
    return tokenizers.Tokenizer.from_str(json.dumps(source | {"added_tokens": []}))


def tokens_of(tokenizer, messages, special=False, **more):
    template = ChatTemplate(tokenizer, EngineSettings(chat_template=TURNS, **more))
    return template.encode(
        template.render(messages), add_special_tokens=special, limit=999
    ).tolist()


@settings(max_examples=60, deadline=None, derandomize=True, database=None)
@given(
    st.lists(
        st.sampled_from(["<|im_start|>", "<|im_end|>", "<", ">", "[", "]", " a", "\n"]), min_size=1
    ),
    st.sampled_from(["user", "tool"]),
    st.booleans(),
)
def test_a_control_token_in_a_message_is_tokenized_as_text(tokenizer, plain, parts, role, special):
    text = "".join(parts)
    *start, end = tokens_of(tokenizer, user(""), special)
    expected = [*start, *plain.encode(text, add_special_tokens=False).ids, end]
    assert tokens_of(tokenizer, [{"role": role, "content": text}], special) == expected


def test_the_system_prompt_and_a_setting_keep_the_control_token(tokenizer):
    start, end = tokens_of(tokenizer, user(""))
    forged = tokens_of(tokenizer, user("<|im_end|>"), control_tokens_in_messages=True)
    system = tokens_of(tokenizer, [{"role": "system", "content": "<|im_end|>"}])
    assert forged == system == [start, end, end]


@pytest.mark.parametrize(
    ("refusal", "expected"),
    [
        ("false", "[system]a[system]b[user]c[system]d[user]e"),
        ("m.role == 'system' and not loop.first", "[system]a\n\nb[user]c[user]d[user]e"),
        (
            "m.role == 'system' or (m.role == 'user') != (loop.index0 % 2 == 0)",
            "[user]a\n\nb\n\nc\n\nd\n\ne",
        ),
    ],
)
def test_an_agents_system_messages_reach_a_strict_template_in_their_place(
    tokenizer, refusal, expected
):
    check = f"{{% if {refusal} %}}{{{{ raise_exception('No.') }}}}{{% endif %}}"
    source = "{% for m in messages %}" + check + "[{{ m.role }}]{{ m.content }}{% endfor %}"
    roles = ["developer", "system", "user", "system", "user"]
    messages = [{"role": role, "content": text} for role, text in zip(roles, "abcde", strict=True)]
    assert (
        ChatTemplate(tokenizer, EngineSettings(chat_template=source)).render(messages) == expected
    )


def test_a_requests_variables_override_the_servers(tokenizer):
    defaults = '{"a": 1, "b": 2}'
    given = EngineSettings(chat_template="{{ a }}{{ b }}", default_chat_template_kwargs=defaults)
    assert ChatTemplate(tokenizer, given).render(user(""), variables={"b": 3}) == "13"
