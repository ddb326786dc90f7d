"""An adapter from elsewhere has the same effect as under PEFT, or it is rejected."""

import json
import shutil

import peft
import pytest
import safetensors.torch
import torch
from transformers import AutoModelForCausalLM, AutoModelForImageTextToText, AutoTokenizer

import forearm
from forearm.core.errors import InputError
from forearm.engine.requests import ScoringRequest
from forearm.models.merging import merge_adapter
from forearm.models.model_files import resolve_model

REQUEST = ScoringRequest(tuple(range(50, 70)), prompt_length=1)


@torch.no_grad()
def compute_logprob(model, request=REQUEST):
    input_ids = torch.tensor([request.token_ids])
    logprobs = model(input_ids=input_ids).logits[0, :-1].log_softmax(-1)
    return logprobs.gather(1, input_ids[0, 1:, None]).sum().item()


def save_random_adapter(model, adapter_directory, **lora_options):
    """Return the PEFT model. Random noise on every trainable parameter replaces training."""
    torch.manual_seed(1)
    peft_model = peft.get_peft_model(model, peft.LoraConfig(**{"target_modules": ["v_proj"]} | lora_options))
    for parameter in peft_model.parameters():
        if parameter.requires_grad:
            parameter.data += 0.1 * torch.randn_like(parameter)
    peft_model.save_pretrained(adapter_directory)
    return peft_model.eval()


def rewrite_tensors(adapter_directory, transform_fn):
    path = adapter_directory / "adapter_model.safetensors"
    safetensors.torch.save_file(transform_fn(safetensors.torch.load(path.read_bytes())), path)


def update_json(path, **values):
    path.write_text(json.dumps(json.loads(path.read_text()) | values))


@pytest.mark.parametrize(
    "lora_options",
    [
        {"target_modules": ["v_proj", "lm_head"]},
        {"target_modules": ["v_proj", "embed_tokens"]},
        {"target_modules": ["embed_tokens", "lm_head"]},
        {"target_modules": ["v_proj", "embed_tokens"], "ensure_weight_tying": True},
        {"modules_to_save": ["lm_head"]},
        {"modules_to_save": ["embed_tokens"]},
        {"trainable_token_indices": [52, 53]},
    ],
    ids=str,
)
def test_adapter_on_tied_embeddings_matches_peft(lora_options, make_family_model, load_model, tmp_path):
    model = AutoModelForCausalLM.from_pretrained(make_family_model("llama3.2"))
    expected = compute_logprob(save_random_adapter(model, tmp_path / "adapter", **lora_options))
    assert load_model(tmp_path / "adapter").compute_sequence_logprobs([REQUEST]) == pytest.approx([expected])
    merge_adapter(resolve_model(str(tmp_path / "adapter")), tmp_path / "merged", "auto")
    assert compute_logprob(AutoModelForCausalLM.from_pretrained(tmp_path / "merged")) == pytest.approx(
        expected
    )


@pytest.mark.parametrize(
    "lora_options",
    [{"modules_to_save": ["embed_tokens", "lm_head"]}, {"trainable_token_indices": [52]}, {}],
    ids=str,
)
def test_adapter_with_added_tokens_matches_peft(lora_options, make_family_model, load_model, tmp_path):
    tokenizer = AutoTokenizer.from_pretrained(make_family_model("llama3.1"))
    tokenizer.add_tokens(["<added>"])
    tokenizer.save_pretrained(tmp_path)
    model = AutoModelForCausalLM.from_pretrained(make_family_model("llama3.1"))
    model.resize_token_embeddings(len(tokenizer), mean_resizing=False)
    request = ScoringRequest((50, len(tokenizer) - 1, 51, 52), prompt_length=1)
    expected = compute_logprob(save_random_adapter(model, tmp_path, **lora_options), request)
    assert load_model(tmp_path).compute_sequence_logprobs([request]) == pytest.approx([expected])


def test_added_token_without_embedding_is_rejected(make_family_model, load_model, tmp_path):
    tokenizer = AutoTokenizer.from_pretrained(make_family_model("llama3.1"))
    save_random_adapter(AutoModelForCausalLM.from_pretrained(make_family_model("llama3.1")), tmp_path)
    tokenizer.add_special_tokens({"pad_token": "<|pad|>"})
    tokenizer.save_pretrained(tmp_path)
    load_model(tmp_path).compute_sequence_logprobs([REQUEST])  # no prompt contains a padding token
    tokenizer.add_tokens(["<added>"])
    tokenizer.save_pretrained(tmp_path)
    with pytest.raises(InputError, match=r"<added>.*no embedding"):
        load_model(tmp_path).compute_sequence_logprobs([REQUEST])


@pytest.mark.parametrize("use_dora", [False, True])
@pytest.mark.parametrize("auto_class", [AutoModelForCausalLM, AutoModelForImageTextToText])
def test_adapter_from_either_class_applies_to_multimodal_model(
    auto_class, use_dora, make_family_model, load_model, tmp_path
):
    model = auto_class.from_pretrained(make_family_model("qwen3.5"))
    expected = compute_logprob(save_random_adapter(model, tmp_path, use_dora=use_dora))
    assert load_model(tmp_path).compute_sequence_logprobs([REQUEST]) == pytest.approx([expected])


def test_training_keeps_vision_weights_of_input_adapter(make_family_model, write_jsonl, pair_rows, tmp_path):
    model = AutoModelForImageTextToText.from_pretrained(make_family_model("gemma3"))
    expected = compute_logprob(save_random_adapter(model, tmp_path / "input"))
    overrides = {"dtype": "float32", "train.learning_rate": 1e-12}
    run = forearm.train(
        tmp_path / "input", pairs=write_jsonl(pair_rows), out=tmp_path / "run", settings=overrides
    )
    trained_model = peft.PeftModel.from_pretrained(
        AutoModelForImageTextToText.from_pretrained(make_family_model("gemma3")), run.folder / "adapter"
    )
    assert compute_logprob(trained_model) == pytest.approx(expected)
    assert any("vision_tower" in key and "lora_B" in key for key in trained_model.state_dict())


@pytest.mark.parametrize("use_dora", [False, True])
def test_adapter_with_unknown_keys_is_rejected(use_dora, make_family_model, load_model, tmp_path):
    model = AutoModelForCausalLM.from_pretrained(make_family_model("llama3.1"))
    save_random_adapter(model, tmp_path, use_dora=use_dora)
    rewrite_tensors(tmp_path, lambda tensors: {key.replace("layers", "h"): tensors[key] for key in tensors})
    with pytest.raises(InputError, match="base_model_name_or_path"):
        load_model(tmp_path).compute_sequence_logprobs([REQUEST])


DAMAGE_FUNCTIONS = {
    "Cannot read the adapter": lambda path: (path / "adapter_model.safetensors").write_bytes(b"truncated"),
    "Cannot read .*adapter_config.json": lambda path: (path / "adapter_config.json").write_text("{"),
    "has no tensors": lambda path: rewrite_tensors(path, lambda _: {}),
    "is missing": lambda path: rewrite_tensors(path, lambda tensors: dict(list(tensors.items())[1:])),
    "is not finite": lambda path: rewrite_tensors(
        path, lambda tensors: {key: tensors[key] / 0 for key in tensors}
    ),
    "but r=3": lambda path: update_json(path / "adapter_config.json", r=3),
    "lora_alpha=null": lambda path: update_json(path / "adapter_config.json", lora_alpha=None),
}


@pytest.mark.parametrize("message", DAMAGE_FUNCTIONS)
def test_damaged_adapter_is_an_input_error(message, make_family_model, load_model, tmp_path):
    save_random_adapter(AutoModelForCausalLM.from_pretrained(make_family_model("llama3.1")), tmp_path)
    DAMAGE_FUNCTIONS[message](tmp_path)
    with pytest.raises(InputError, match=message):
        load_model(tmp_path)


def test_export_keeps_tensors_that_transformers_skips(make_family_model, tmp_path):
    base_directory = shutil.copytree(make_family_model("qwen3.5"), tmp_path / "base")
    weights_file = base_directory / "model.safetensors"
    tensors = safetensors.torch.load(weights_file.read_bytes()) | {"mtp.fc.weight": torch.ones(2, 2)}
    safetensors.torch.save_file(tensors, weights_file, {"format": "pt"})
    save_random_adapter(AutoModelForImageTextToText.from_pretrained(base_directory), tmp_path / "adapter")
    merge_adapter(resolve_model(str(tmp_path / "adapter")), tmp_path / "merged", "auto")
    index = json.loads((tmp_path / "merged" / "model.safetensors.index.json").read_text())
    assert index["weight_map"].keys() == tensors.keys()
