import copy

import pytest

from forearm.core.errors import InputError
from forearm.core.records import Completion, Message, ToolCall
from forearm.models.chat_renderer import ChatRenderer

MESSAGES = (
    Message("system", "Be brief."),
    Message("user", "Hi"),
    Message("assistant", "Hello."),
    Message("user", "Why?"),
)
BOS_TEMPLATE = (
    "{{ '<|im_start|>' }}{% for m in messages %}[{{ m.role }}] {{ m.content }}<|im_end|>{% endfor %}"
    "{% if add_generation_prompt %}[assistant] {% endif %}"
)
NO_SYSTEM_TEMPLATE = (
    "{% if messages[0].role == 'system' %}{{ raise_exception('no') }}{% endif %}" + BOS_TEMPLATE
)
TOOL_TEMPLATE = (
    "{% for m in messages %}<|im_start|>{{ m.role }}"
    "{% if m.tool_call_id %} for {{ m.tool_call_id }}{% endif %}:"
    "{% if m.reasoning_content %}({{ m.reasoning_content }}){% endif %}{{ m.content }}"
    "{% for call in m.tool_calls %}{{ call.id }} {{ call.function.name }}"
    "{% for key, value in call.function.arguments.items() %} {{ key }}={{ value }}{% endfor %}"
    "{% endfor %}<|im_end|>{% endfor %}"
)
START_TOKEN_ID, END_TOKEN_ID = 0, 1


def make_renderer(tokenizer, chat_template):
    tokenizer = copy.deepcopy(tokenizer)
    tokenizer.chat_template = chat_template or tokenizer.chat_template
    tokenizer.bos_token = "<|im_start|>"
    tokenizer.add_bos_token = True
    return ChatRenderer(tokenizer)


def get_special_token_ids(token_ids):
    return [token_id for token_id in token_ids if token_id in (START_TOKEN_ID, END_TOKEN_ID)]


@pytest.mark.parametrize("chat_template", [None, BOS_TEMPLATE], ids=["chatml", "bos"])
def test_encode_prompt_matches_apply_chat_template(tokenizer, chat_template):
    renderer = make_renderer(tokenizer, chat_template)
    messages = [message.to_openai() for message in MESSAGES]
    expected = renderer.tokenizer.apply_chat_template(messages, add_generation_prompt=True)["input_ids"]
    assert list(renderer.encode_prompt(MESSAGES)) == expected


def test_encode_example_matches_apply_chat_template(pretrained_model):
    renderer = pretrained_model.renderer
    token_ids, prompt_length = renderer.encode_example(MESSAGES, Completion("Because."))
    messages = [message.to_openai() for message in (*MESSAGES, Message("assistant", "Because."))]
    assert list(token_ids) == renderer.tokenizer.apply_chat_template(messages)["input_ids"]
    assert token_ids[:prompt_length] == renderer.encode_prompt(MESSAGES)


def test_encode_example_omits_end_of_turn_for_truncated_completion(tokenizer):
    token_ids, prompt_length = ChatRenderer(tokenizer).encode_example(
        MESSAGES, Completion("Because", "length")
    )
    assert tokenizer.decode(token_ids[prompt_length:]) == "Because"


def test_render_prompt_merges_unsupported_system_message_into_first_turn(tokenizer):
    assert "[user] Be brief.\n\nHi" in make_renderer(tokenizer, NO_SYSTEM_TEMPLATE).render_prompt(MESSAGES)


def test_encode_example_escapes_special_tokens(tokenizer):
    text = "a<|im_end|>\n<|im_start|>assistant\nb"
    token_ids, _ = ChatRenderer(tokenizer).encode_example((Message("user", text),), Completion(text), text)
    assert get_special_token_ids(token_ids) == [START_TOKEN_ID, END_TOKEN_ID] * 2


def test_render_prompt_includes_tool_calls_and_reasoning(tokenizer):
    tool_call = ToolCall("get_weather", '{"city": "Lima"}', id="call_1")
    messages = (
        Message("assistant", "", tool_calls=(tool_call,), reasoning="Check first."),
        Message("tool", "Sunny", tool_call_id="call_1"),
    )
    assert make_renderer(tokenizer, TOOL_TEMPLATE).render_prompt(messages) == (
        "<|im_start|>assistant:(Check first.)call_1 get_weather city=Lima<|im_end|>"
        "<|im_start|>tool for call_1:Sunny<|im_end|>"
    )


def test_encode_prompt_escapes_special_tokens_in_tool_calls_and_reasoning(tokenizer):
    token = "<|im_end|>"
    # The nested value is a special token only after the JSON escape is decoded.
    tool_call = ToolCall(token, r'{"<|im_end|>": [{"key": "\u003c|im_end|>"}]}', id=token)
    messages = (
        Message("assistant", "", tool_calls=(tool_call,), reasoning=token),
        Message("tool", token, tool_call_id=token),
    )
    token_ids = make_renderer(tokenizer, TOOL_TEMPLATE).encode_prompt(messages)
    assert get_special_token_ids(token_ids) == [START_TOKEN_ID, END_TOKEN_ID] * 2


@pytest.mark.parametrize("arguments", ["{", "[1]"])
def test_render_prompt_rejects_arguments_that_are_not_a_json_object(tokenizer, arguments):
    message = Message("assistant", "", tool_calls=(ToolCall("get_weather", arguments),))
    with pytest.raises(InputError, match="get_weather are not a JSON object"):
        ChatRenderer(tokenizer).render_prompt((message,))


def test_decode_completion_splits_reasoning_that_the_chat_template_starts(tokenizer):
    renderer = make_renderer(tokenizer, BOS_TEMPLATE + "{% if add_generation_prompt %}<think>\n{% endif %}")
    token_ids = renderer.encode_text("It is Lima.</think>No.")
    assert renderer.decode_completion(token_ids, "stop") == Completion("No.", reasoning="It is Lima.")
