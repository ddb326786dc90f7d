import json
import shutil

import peft
import pytest
import safetensors.torch
import torch
from transformers import AutoModelForCausalLM, AutoTokenizer, BitsAndBytesConfig

import forearm
from forearm.core.errors import InputError

INPUT_IDS = torch.arange(50, 70)[None]
QUANTIZATION_OPTIONS = {
    "4bit": {"load_in_4bit": True, "bnb_4bit_quant_type": "nf4", "bnb_4bit_use_double_quant": True},
    "8bit": {"load_in_8bit": True},
}


def copy_with_config(model_directory, output_directory, **values):
    config_file = shutil.copytree(model_directory, output_directory) / "config.json"
    config_file.write_text(json.dumps(json.loads(config_file.read_text()) | values))
    return output_directory


@pytest.mark.parametrize(("bits", "dtype"), [("4bit", "float32"), ("4bit", "bfloat16"), ("8bit", "float32")])
def test_bitsandbytes_checkpoint_is_trained_and_exported(
    bits, dtype, make_family_model, write_jsonl, pair_rows, tmp_path
):
    base_directory, quantized_directory = make_family_model("llama3.2"), tmp_path / "quantized"
    config = BitsAndBytesConfig(**QUANTIZATION_OPTIONS[bits])
    model = AutoModelForCausalLM.from_pretrained(
        base_directory, dtype=torch.bfloat16, quantization_config=config, device_map="cpu"
    )
    model.save_pretrained(quantized_directory)
    AutoTokenizer.from_pretrained(base_directory).save_pretrained(quantized_directory)

    overrides = {"dtype": dtype, "train.epochs": 6, "train.learning_rate": 0.01}
    run = forearm.train(
        quantized_directory, pairs=write_jsonl(pair_rows[:2]), out=tmp_path / "run", settings=overrides
    )
    losses = run.results.train.loss_by_epoch
    assert losses[-1] < losses[0] / 2

    merged_directory = forearm.export(run.folder, to="merged", out=tmp_path / "merged")
    assert "quantization_config" not in json.loads((merged_directory / "config.json").read_text())
    merged_logits = AutoModelForCausalLM.from_pretrained(merged_directory)(INPUT_IDS).logits
    model = AutoModelForCausalLM.from_pretrained(quantized_directory, device_map="cpu")
    base_logits = model(INPUT_IDS).logits
    peft_logits = peft.PeftModel.from_pretrained(model, run.folder / "adapter")(INPUT_IDS).logits
    tolerance = 0.2 if bits == "8bit" else 0.1  # 8-bit layers also round their inputs
    assert (merged_logits - peft_logits).norm() < tolerance * (base_logits - peft_logits).norm()


def quantize_to_fp8(tensors):
    for key in [key for key in tensors if "language_model" in key and key.endswith("_proj.weight")]:
        tensors[key] = (tensors[key] * 4).to(torch.float8_e4m3fn)
        tensors[f"{key}_scale_inv"] = torch.tensor(0.25)
    skipped_modules = ["model.vision_tower", "model.multi_modal_projector", "lm_head"]
    return {"quant_method": "fp8", "weight_block_size": None, "modules_to_not_convert": skipped_modules}


def quantize_to_mxfp4(tensors):
    """Replace the experts with random blocks of 32 values in 16 bytes, each with an 8-bit exponent."""
    for key in [key for key in tensors if key.endswith(("experts.gate_up_proj", "experts.down_proj"))]:
        expert_count, in_features, out_features = tensors.pop(key).shape
        shape = (expert_count, out_features, in_features // 32)
        tensors[f"{key}_blocks"] = torch.randint(256, (*shape, 16), dtype=torch.uint8)
        tensors[f"{key}_scales"] = torch.full(shape, 123, dtype=torch.uint8)
    skipped_modules = [
        "model.layers.*.self_attn",
        "model.layers.*.mlp.router",
        "model.embed_tokens",
        "lm_head",
    ]
    return {"quant_method": "mxfp4", "modules_to_not_convert": skipped_modules}


@pytest.mark.parametrize(
    ("family_name", "quantize_fn"), [("mistral3", quantize_to_fp8), ("gpt-oss", quantize_to_mxfp4)]
)
def test_published_quantization_is_dequantized_for_training_and_export(
    family_name, quantize_fn, make_family_model, write_jsonl, pair_rows, tmp_path
):
    tensors = safetensors.torch.load_file(make_family_model(family_name) / "model.safetensors")
    tensors = {key: tensor.bfloat16() for key, tensor in tensors.items()}
    expected_keys = set(tensors)
    model_directory = copy_with_config(
        make_family_model(family_name),
        tmp_path / "model",
        dtype="bfloat16",
        quantization_config=quantize_fn(tensors),
    )
    assert set(tensors) != expected_keys
    safetensors.torch.save_file(tensors, model_directory / "model.safetensors", {"format": "pt"})
    overrides = {"dtype": "float32", "train.epochs": 4, "train.learning_rate": 0.005}
    run = forearm.train(
        model_directory, pairs=write_jsonl(pair_rows[:1]), out=tmp_path / "run", settings=overrides
    )
    assert run.results.train.loss_by_epoch[-1] < run.results.train.loss_by_epoch[0]
    merged_directory = forearm.export(run.folder, to="merged", out=tmp_path / "merged")
    assert set(safetensors.torch.load_file(merged_directory / "model.safetensors")) == expected_keys


@pytest.mark.parametrize(
    ("config_values", "message"),
    [
        ({"quantization_config": {"quant_method": "awq", "bits": 4}}, "quant_method=awq"),
        ({"model_type": "custom_decoder"}, "model_type=custom_decoder"),
    ],
)
def test_unsupported_checkpoint_is_rejected_before_any_work(
    config_values, message, make_family_model, write_jsonl, pair_rows, tmp_path
):
    model_directory = copy_with_config(make_family_model("llama3.2"), tmp_path / "model", **config_values)
    with pytest.raises(InputError, match=message):
        forearm.train(model_directory, pairs=write_jsonl(pair_rows), out=tmp_path / "run")
    assert not (tmp_path / "run").exists()
