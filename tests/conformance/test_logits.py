"""The engine's logprobs and gradients equal those of transformers, with any logit scale and soft cap."""

from dataclasses import replace

import pytest
import torch
from conformance.families import FAMILIES, get_auto_class, save_model

from forearm.engine.requests import ScoringRequest

REQUEST = ScoringRequest(tuple(range(50, 70)), prompt_length=8)
GEMMA4, LLAMA = FAMILIES["gemma4"], FAMILIES["llama3.1"]
VARIANTS = {
    "shared_kv": replace(
        GEMMA4,
        text_options=GEMMA4.text_options
        | {
            "num_hidden_layers": 4,
            "layer_types": 2 * GEMMA4.text_options["layer_types"],
            "num_kv_shared_layers": 2,
        },
    ),
    "soft_cap": replace(GEMMA4, text_options=GEMMA4.text_options | {"final_logit_softcapping": 2.0}),
    "logits_scaling": replace(LLAMA, model_type="granite", text_options={"logits_scaling": 4.0}),
    "logit_scale": replace(LLAMA, model_type="cohere", text_options={"logit_scale": 0.25}),
}


def compute_expected_values(family, model_directory):
    """Return the logprob of `REQUEST`, and its one-hot gradients at positions 2 to 5."""
    model = get_auto_class(family).from_pretrained(model_directory)
    embedding, outputs = model.get_input_embeddings(), []
    embedding.register_forward_hook(lambda _module, _inputs, output: outputs.append(output))
    input_ids = torch.tensor([REQUEST.token_ids])
    logprobs = model(input_ids=input_ids).logits[0, 7:-1].log_softmax(-1)
    logprob = logprobs.gather(1, input_ids[0, 8:, None]).sum()
    (gradients,) = torch.autograd.grad(logprob, outputs[0])
    return logprob.item(), gradients[0, 2:6] @ embedding.weight.T


@pytest.mark.parametrize("family_name", FAMILIES | VARIANTS)
def test_logprobs_and_gradients_match_transformers(family_name, load_model, tmp_path):
    family = (FAMILIES | VARIANTS)[family_name]
    logprob, gradients = compute_expected_values(family, save_model(family, tmp_path))
    for dtype, tolerance in (("bfloat16", 0.02), ("float32", 1e-5)):
        model = load_model(tmp_path, dtype)
        assert model.compute_sequence_logprobs([REQUEST]) == pytest.approx([logprob], rel=tolerance)
        with model.activate_runner() as runner:
            assert runner.supports_prefix_sharing or family_name not in VARIANTS
    assert (model.compute_one_hot_gradients(REQUEST, 2, 6) - gradients).norm() < 1e-3 * gradients.norm()


def test_unknown_logit_transform_disables_prefix_sharing(load_model, tmp_path):
    """Llama ignores the key. Applying it would change the logits by less than the self-test's tolerance."""
    save_model(replace(LLAMA, text_options={"final_logit_softcapping": 30.0}), tmp_path)
    with load_model(tmp_path, "bfloat16").activate_runner() as runner:
        assert not runner.supports_prefix_sharing
