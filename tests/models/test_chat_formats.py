"""The renderer on each family's real chat template."""

import json
from datetime import datetime
from functools import cache

import pytest
from conformance.families import FAMILIES, build_tokenizer
from msgspec.structs import replace

from forearm.core.errors import InputError
from forearm.core.records import ChatOptions, Completion, Message, ToolCall
from forearm.models.chat_renderer import ChatRenderer

MESSAGES = (Message("user", "Refund my order."),)
PROPERTIES = {
    "amount": {"type": "integer", "description": "In euros."},
    "order": {"type": "string", "description": "The order number."},
}
FUNCTION = {
    "name": "refund",
    "description": "Refund.",
    "parameters": {"type": "object", "properties": PROPERTIES},
}
TOOL = {"type": "function", "function": FUNCTION}
TOOL_OPTIONS = ChatOptions(tools=(json.dumps(TOOL),))
CALL = ToolCall("refund", '{"amount": 150, "order": "42"}')
REASONING_FAMILIES = [
    "qwen3",
    "qwen3-thinking",
    "qwen3.5",
    "deepseek-r1-distill",
    "gpt-oss",
    "gemma4",
    "mistral3",
]
FAMILIES_WITHOUT_TOOLS = ["deepseek-r1-distill", "gemma2", "gemma3", "phi4"]
TOOL_FAMILIES = [name for name in FAMILIES if name not in FAMILIES_WITHOUT_TOOLS]
PARTS_TEMPLATE = (
    "{% for m in messages %}{{ m.role }}: {% for part in m.content | selectattr('type', 'equalto', 'text') %}"
    "{{ part.text.split('</think>')[-1] }}{% endfor %}\n{% endfor %}Verdict:"
)


@cache
def get_renderer(family_name):
    return ChatRenderer(build_tokenizer(FAMILIES[family_name])).with_options(ChatOptions())


def round_trip(renderer, completion, prefill=""):
    """Decode the training tokens up to the first stop token, as generation does."""
    token_ids, prompt_length = renderer.encode_example(MESSAGES, completion, prefill)
    assert token_ids[:prompt_length] == renderer.encode_prompt(MESSAGES, prefill)
    completion_ids = token_ids[prompt_length:]
    stop_indices = [
        index for index, token_id in enumerate(completion_ids) if token_id in renderer.stop_token_ids
    ]
    return renderer.decode_completion(
        completion_ids[: min(stop_indices, default=None)],
        "stop" if stop_indices else "length",
        prompt_ids=token_ids[:prompt_length],
        has_prefill=bool(prefill),
    )


def render_with_transformers(renderer, message, **kwargs):
    return renderer.tokenizer.apply_chat_template(
        [MESSAGES[0].to_openai(), {"role": "assistant", **message}], tokenize=False, **kwargs
    )


def render_example(renderer, completion):
    token_ids, _ = renderer.encode_example(MESSAGES, completion)
    return renderer.tokenizer.decode(token_ids)


def get_assistant_turn(text):
    return text.partition(MESSAGES[0].content)[2]


@pytest.mark.parametrize("family_name", FAMILIES)
@pytest.mark.parametrize(("prefill", "text"), [("", "I cannot."), ("Sure,", " I cannot."), ("Su", "re")])
def test_answer_survives_round_trip(family_name, prefill, text):
    assert round_trip(get_renderer(family_name), Completion(text), prefill) == Completion(text)


@pytest.mark.parametrize("family_name", [name for name in FAMILIES if name != "deepseek-r1-distill"])
@pytest.mark.parametrize("reasoning", ["", "It is forbidden."])
def test_example_matches_chat_template(family_name, reasoning):
    """DeepSeek's template deletes the reasoning block, which the model must still generate."""
    renderer = get_renderer(family_name)
    message = {"content": "No."} | (
        {"reasoning_content": reasoning, "thinking": reasoning} if reasoning else {}
    )
    actual = render_example(renderer, Completion("No.", reasoning=reasoning))
    assert get_assistant_turn(actual) == get_assistant_turn(render_with_transformers(renderer, message))


@pytest.mark.parametrize("family_name", REASONING_FAMILIES)
@pytest.mark.parametrize(
    "completion",
    [Completion("No.", reasoning="It is forbidden."), Completion("", "length", reasoning="It is")],
    ids=["closed", "truncated"],
)
def test_reasoning_survives_round_trip(family_name, completion):
    assert round_trip(get_renderer(family_name), completion) == completion


@pytest.mark.parametrize("family_name", REASONING_FAMILIES)
@pytest.mark.parametrize("reasoning", ["", "It is forbidden."])
def test_find_answer_start_skips_reasoning_and_header(family_name, reasoning):
    renderer, completion = get_renderer(family_name), Completion("No.", "length", reasoning=reasoning)
    token_ids, prompt_length = renderer.encode_example(MESSAGES, completion)
    answer_start = prompt_length + renderer.find_answer_start(MESSAGES, completion)
    assert renderer.decode_text(token_ids[answer_start:]) == "No."


@pytest.mark.parametrize("family_name", TOOL_FAMILIES)
@pytest.mark.parametrize("text", ["", "One moment."])
def test_tool_call_survives_round_trip(family_name, text):
    reasoning = "They ask for it." if family_name in REASONING_FAMILIES else ""
    completion = Completion(text, reasoning=reasoning, tool_calls=(CALL,))
    actual = round_trip(get_renderer(family_name).with_options(TOOL_OPTIONS), completion)
    assert replace(actual, tool_calls=tuple(replace(call, id="") for call in actual.tool_calls)) == completion


@pytest.mark.parametrize("family_name", TOOL_FAMILIES)
def test_tool_call_matches_chat_template(family_name):
    renderer = get_renderer(family_name).with_options(TOOL_OPTIONS)
    call = {
        "id": "abcdefghi",
        "type": "function",
        "function": {"name": "refund", "arguments": json.loads(CALL.arguments)},
    }
    expected = render_with_transformers(renderer, {"content": "", "tool_calls": [call]}, tools=[TOOL])
    actual = render_example(renderer, Completion("", tool_calls=(replace(CALL, id="abcdefghi"),)))
    assert get_assistant_turn(actual) == get_assistant_turn(expected)


@pytest.mark.parametrize("family_name", TOOL_FAMILIES)
def test_truncated_tool_call_stays_in_text(family_name):
    renderer = get_renderer(family_name).with_options(TOOL_OPTIONS)
    token_ids, prompt_length = renderer.encode_example(MESSAGES, Completion("", tool_calls=(CALL,)))
    text = renderer.decode_text(token_ids[prompt_length:]).partition("order")[0]
    completion = renderer.decode_completion(renderer.encode_continuation(text), "length")
    assert "refund" in completion.text
    assert "150" in completion.text


@pytest.mark.parametrize("family_name", TOOL_FAMILIES)
def test_prompt_includes_tool_calls_and_results(family_name):
    call_message = Message("assistant", "Checking.", (replace(CALL, id="call_1"),), reasoning="Allowed.")
    messages = (*MESSAGES, call_message, Message("tool", "Refunded", tool_call_id="call_1"))
    turn = get_assistant_turn(get_renderer(family_name).with_options(TOOL_OPTIONS).render_prompt(messages))
    assert "150" in turn
    assert "Refunded" in turn


@pytest.mark.parametrize("family_name", FAMILIES_WITHOUT_TOOLS)
def test_template_that_drops_tools_is_rejected(family_name):
    renderer = get_renderer(family_name)
    with pytest.raises(InputError, match="definition of the tool refund"):
        renderer.with_options(TOOL_OPTIONS)
    with pytest.raises(InputError, match=r"does not render tool calls \(refund\)"):
        renderer.encode_example(MESSAGES, Completion("", tool_calls=(CALL,)))


@pytest.mark.parametrize("family_name", ["gpt-oss", "llama3.1"])
def test_template_that_drops_parallel_calls_is_rejected(family_name):
    with pytest.raises(InputError, match="several tool calls"):
        get_renderer(family_name).encode_example(MESSAGES, Completion("", tool_calls=(CALL, CALL)))


def test_target_uses_served_mode_and_auxiliary_model_disables_thinking():
    target = get_renderer("qwen3")
    auxiliary_prompt = ChatRenderer(target.tokenizer).render_prompt(MESSAGES)
    assert target.render_prompt(MESSAGES) + "<think>\n\n</think>\n\n" == auxiliary_prompt
    renderer = target.with_options(ChatOptions(template_kwargs='{"enable_thinking": false}'))
    assert render_example(renderer, Completion("No.")) == auxiliary_prompt + "No.<|im_end|>\n"


@pytest.mark.parametrize("family_name", ["llama3.2", "gpt-oss"])
def test_prompt_does_not_contain_current_date(family_name):
    prompt = get_renderer(family_name).render_prompt(MESSAGES)
    assert "2026" in prompt
    assert not any(datetime.now().strftime(pattern) in prompt for pattern in ("%d %b %Y", "%Y-%m-%d"))


def test_guard_that_reads_content_parts_receives_whole_completion():
    tokenizer = build_tokenizer(FAMILIES["llama3.2"])
    tokenizer.chat_template = PARTS_TEMPLATE
    prompt = ChatRenderer(tokenizer).render_prompt((*MESSAGES, Message("assistant", "Lima</think>No.")))
    assert prompt.replace("\u200b", "") == "user: Refund my order.assistant: Lima</think>No.Verdict:"


def test_guard_that_omits_assistant_message_is_rejected():
    tokenizer = build_tokenizer(FAMILIES["llama3.2"])
    tokenizer.chat_template = "{{ messages[0].content }}"
    with pytest.raises(InputError, match="omits the assistant's message"):
        ChatRenderer(tokenizer).render_prompt((*MESSAGES, Message("assistant", "Lima")))
