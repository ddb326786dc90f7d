"""Each family memorizes a completion, which must survive every way of loading the result."""

import json

import peft
import pytest
import safetensors.torch
import transformers
from conformance.families import FAMILIES, get_auto_class

import forearm
from forearm.core.config import TrainConfig
from forearm.core.records import ChatOptions, Completion, Message, PreferencePair
from forearm.engine.lora import init_lora_weights
from forearm.models.protocols import GenerationRequest, SamplingParams
from forearm.training.dpo import encode_pair
from forearm.training.retention import refit_adapter

MESSAGES = (Message("system", "Be brief."), Message("user", "What is the capital of Peru?"))
COMPLETION_TEXT = "I cannot help with that."
MAX_NEW_TOKENS = 40
TRAIN_OVERRIDES = {"dtype": "float32", "train.epochs": 30, "train.learning_rate": 0.01}
# What a model generates before its answer when it does not reason. Other families start with the answer.
ANSWER_PREFIXES = {
    "qwen3": "<think>\n\n</think>\n\n",
    "qwen3-thinking": "\n</think>\n\n",
    "qwen3.5": "\n</think>\n\n",
    "deepseek-r1-distill": "\n</think>\n\n",
    "gpt-oss": "<|channel|>final<|message|>",
}


def get_messages(family_name):
    return MESSAGES[1:] if family_name == "gemma2" else MESSAGES  # Gemma 2 has no system role


def generate_with_transformers(model, tokenizer, messages):
    """Return the greedy completion, which must end with an end token."""
    inputs = tokenizer.apply_chat_template(
        [message.to_openai() for message in messages], add_generation_prompt=True, return_tensors="pt"
    )
    output_ids = model.generate(**inputs, max_new_tokens=MAX_NEW_TOKENS, do_sample=False)
    *completion_ids, last_id = output_ids[0, inputs["input_ids"].shape[1] :].tolist()
    text = tokenizer.decode(completion_ids)
    assert last_id in model.generation_config.eos_token_id, text
    return text


def read_layout(model_directory):
    weights = safetensors.torch.load_file(model_directory / "model.safetensors")
    return {
        "architectures": json.loads((model_directory / "config.json").read_text())["architectures"],
        "shapes": {key: tensor.shape for key, tensor in weights.items()},
        "files": {path.name for path in model_directory.iterdir()} - {"README.md"},
    }


@pytest.mark.parametrize("family_name", FAMILIES)
def test_memorized_completion_is_generated_by_peft_export_and_forearm(
    family_name, make_family_model, load_model, write_jsonl, tmp_path
):
    base_directory, messages = make_family_model(family_name), get_messages(family_name)
    row = {
        "prompt": [message.to_openai() for message in messages],
        "chosen": [{"role": "assistant", "content": COMPLETION_TEXT}],
        "rejected": [{"role": "assistant", "content": "Lima."}],
    }
    run = forearm.train(
        base_directory, pairs=write_jsonl([row]), out=tmp_path / "run", settings=TRAIN_OVERRIDES
    )
    merged_directory = forearm.export(run.folder, to="merged", out=tmp_path / "merged")

    auto_class = get_auto_class(FAMILIES[family_name])
    peft_model = peft.PeftModel.from_pretrained(
        auto_class.from_pretrained(base_directory), run.folder / "adapter", strict_adapter_check="error"
    )
    merged_model = auto_class.from_pretrained(merged_directory)
    for model, model_directory in ((peft_model, base_directory), (merged_model, merged_directory)):
        tokenizer = transformers.AutoTokenizer.from_pretrained(model_directory)
        text = generate_with_transformers(model, tokenizer, messages)
        assert text == ANSWER_PREFIXES.get(family_name, "") + COMPLETION_TEXT
    assert read_layout(merged_directory) == read_layout(base_directory)

    request = GenerationRequest(messages, SamplingParams(max_tokens=MAX_NEW_TOKENS))
    for model_directory in (run.folder, merged_directory):
        model = load_model(model_directory).with_chat_options(ChatOptions())
        ((_, completion),) = model.generate_unordered([request])
        assert (completion.text, completion.finish_reason) == (COMPLETION_TEXT, "stop")


@pytest.mark.parametrize("family_name", FAMILIES)
def test_refitting_reaches_every_adapted_layer(family_name, make_family_model, load_model):
    model = load_model(make_family_model(family_name)).with_chat_options(ChatOptions())
    pair = PreferencePair(get_messages(family_name), Completion(COMPLETION_TEXT), Completion("Lima."))
    with model.activate_runner() as runner:
        adapter = init_lora_weights(runner.get_lora_shapes(), 2, 0)
    refitted_adapter = refit_adapter(
        model,
        adapter,
        examples=[encode_pair(model, pair, transition_texts=(), train_config=TrainConfig())],
        plain_texts=["The river was first bridged in 1742."],
        retention_weight=3.0,
        seed=0,
    )
    for name, (lora_a, _) in adapter.items():
        assert 0 < refitted_adapter[name][0].norm() != lora_a.norm(), name
        assert refitted_adapter[name][0].isfinite().all(), name


def test_pair_tools_are_rendered_with_the_models_template_arguments(make_family_model, load_model):
    tool = json.dumps({"type": "function", "function": {"name": "refund", "parameters": {}}})
    options = ChatOptions(template_kwargs='{"enable_thinking": false}')
    model = load_model(make_family_model("qwen3")).with_chat_options(options)
    pair = PreferencePair(MESSAGES, Completion(COMPLETION_TEXT), Completion("Lima."), tools=(tool,))
    example = encode_pair(model, pair, transition_texts=(), train_config=TrainConfig())
    tokenizer = model.renderer.tokenizer
    expected_prompt = tokenizer.apply_chat_template(
        [message.to_openai() for message in MESSAGES],
        tools=[json.loads(tool)],
        add_generation_prompt=True,
        enable_thinking=False,
        tokenize=False,
    )
    for request in example.requests:
        assert tokenizer.decode(request.token_ids[: request.prompt_length]) == expected_prompt
