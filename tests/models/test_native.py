import random

import pytest
import torch
from transformers import AutoModelForCausalLM, AutoTokenizer

from forearm.core.config import EmbedConfig
from forearm.core.errors import InputError
from forearm.core.records import Completion, Message
from forearm.data.stop_condition import StopCondition
from forearm.engine.logprobs import compute_logprobs
from forearm.engine.lora import init_lora_weights
from forearm.engine.requests import ScoringRequest
from forearm.models import native
from forearm.models.generation import generate_completions
from forearm.models.protocols import GenerationRequest, SamplingParams

SCORING_REQUESTS = [
    ScoringRequest((5, 6, 7, *random.Random(length).choices(range(2, 300), k=length)), prompt_length=2)
    for length in (60, 1, 90, 20, 45)
]


def make_request(text="Hi", **sampling_options):
    return GenerationRequest((Message("user", text),), SamplingParams(**sampling_options))


def add_random_adapter(model, adapter_directory, seed=0):
    with model.activate_runner() as runner:
        weights = init_lora_weights(runner.get_lora_shapes(), 2, seed)
    rng = torch.Generator().manual_seed(seed)
    for _, lora_b in weights.values():
        lora_b.normal_(generator=rng)
    model.save_adapter(weights, adapter_directory)
    return model.with_adapter(adapter_directory)


@pytest.fixture
def model(make_tiny_model, load_model):
    return load_model(make_tiny_model())


def test_bfloat16_logprobs_are_close_to_float32(model, make_tiny_model, load_model):
    bfloat16_model = load_model(make_tiny_model(), "bfloat16")
    with bfloat16_model.activate_runner() as runner:
        assert runner.supports_prefix_sharing
    expected = model.compute_sequence_logprobs(SCORING_REQUESTS)
    assert bfloat16_model.compute_sequence_logprobs(SCORING_REQUESTS) == pytest.approx(expected, rel=0.02)
    assert generate_completions(bfloat16_model, [make_request(max_tokens=4)])[0].text
    assert bfloat16_model.fingerprint != model.fingerprint


def test_deterministic_batch_size_is_set_only_in_bfloat16(model, make_tiny_model, load_model):
    bfloat16_model = load_model(make_tiny_model(), "bfloat16")
    with model.activate_runner() as runner:
        expected = 256 if runner.hardware.is_cpu else 4096
    assert (model.deterministic_batch_size, bfloat16_model.deterministic_batch_size) == (0, expected)


def test_sampled_completion_depends_on_seed_and_not_on_batch(model):
    requests = [make_request(max_tokens=8, temperature=1.0, seed=seed) for seed in range(6)]
    completions = generate_completions(model, requests)
    assert completions == [generate_completions(model, [request])[0] for request in requests]
    assert len(set(completions)) == len(requests)


def test_stop_condition_truncates_completion(model):
    requests = [
        make_request(max_tokens=8, stop_condition=StopCondition("(?s).")),
        make_request(max_tokens=1),
        make_request(max_tokens=8),
    ]
    stopped, single_token, unconstrained = generate_completions(model, requests)
    assert stopped.text == single_token.text != unconstrained.text
    assert (stopped.finish_reason, single_token.finish_reason) == ("stop_condition", "length")


def test_prompt_longer_than_context_gives_empty_truncated_completion(model):
    requests = [make_request("x " * 5000, max_tokens=3), make_request(max_tokens=3)]
    overlong, valid = generate_completions(model, requests)
    assert overlong == Completion("", "length")
    assert valid.text


def test_interleaved_generators_apply_their_respective_adapters(model, tmp_path):
    models = [add_random_adapter(model, tmp_path), model]
    requests = [make_request(f"Count to {count}.", max_tokens=2 * count) for count in range(1, 5)]
    expected = [list(model.generate_unordered(requests)) for model in models]
    assert expected[0] != expected[1]
    generators = [model.generate_unordered(requests) for model in models]
    assert list(zip(*generators, strict=True)) == list(zip(*expected, strict=True))


def test_adapters_are_inactive_outside_activate_runner(model, tmp_path):
    def compute_runner_logprob():
        return float(compute_logprobs(runner, SCORING_REQUESTS[:1])[0].sum())

    adapted_model = add_random_adapter(model, tmp_path)
    with model.activate_runner() as runner:
        base_logprob = compute_runner_logprob()
    with adapted_model.activate_runner():
        assert compute_runner_logprob() != base_logprob
    assert compute_runner_logprob() == base_logprob

    suspended_generator = adapted_model.generate_unordered([make_request(max_tokens=n) for n in (1, 4)])
    next(suspended_generator)
    assert compute_runner_logprob() == base_logprob


def test_fingerprint_depends_on_adapter_content(model, tmp_path):
    first = add_random_adapter(model, tmp_path / "first")
    second = add_random_adapter(model, tmp_path / "second", seed=1)
    assert len({model.fingerprint, first.fingerprint, second.fingerprint}) == 3
    assert add_random_adapter(model, tmp_path / "copy").fingerprint == first.fingerprint
    assert first.without_adapters().adapters == ()
    assert first.without_adapters().fingerprint == model.fingerprint


def test_loaded_adapter_has_the_fingerprint_of_with_adapter(model, load_model, tmp_path):
    expected = add_random_adapter(model, tmp_path).fingerprint
    loaded_model = load_model(tmp_path)
    assert loaded_model.fingerprint == expected
    assert loaded_model.without_adapters().fingerprint == model.fingerprint

    AutoTokenizer.from_pretrained(model.model_files.tokenizer_directory).save_pretrained(tmp_path)
    assert load_model(tmp_path).fingerprint != expected


def test_compute_sequence_logprobs_resumes_from_journal(model, tmp_path, monkeypatch):
    expected = model.compute_sequence_logprobs(SCORING_REQUESTS)
    chunk_sizes = []

    def interrupt_second_call(runner, requests, prefix):
        chunk_sizes.append(len(requests))
        if len(chunk_sizes) == 2:
            raise KeyboardInterrupt
        return compute_logprobs(runner, requests, prefix)

    monkeypatch.setattr(native, "CHECKPOINT_CHUNK_SIZE", 2)
    monkeypatch.setattr(native, "compute_logprobs", interrupt_second_call)
    with pytest.raises(KeyboardInterrupt):
        model.compute_sequence_logprobs(SCORING_REQUESTS, stage_directory=tmp_path)
    actual = model.compute_sequence_logprobs(SCORING_REQUESTS, stage_directory=tmp_path)
    assert actual == pytest.approx(expected, abs=1e-3)
    assert chunk_sizes == [2, 2, 2, 1]


@pytest.mark.parametrize("architecture", ["llama", "lfm2"])
def test_embed_texts_returns_hidden_state_at_layer(make_tiny_model, load_model, tokenizer, architecture):
    texts = ["What is it?", "What is this, then?", "No"]
    reference_model = AutoModelForCausalLM.from_pretrained(make_tiny_model(architecture))
    model = load_model(make_tiny_model(architecture))
    embeddings = model.embed_texts(texts, EmbedConfig(layer=1, pooling="last"))
    for text, embedding in zip(texts, embeddings, strict=True):
        output = reference_model(torch.tensor([tokenizer.encode(text)]), output_hidden_states=True)
        torch.testing.assert_close(embedding, output.hidden_states[1][0, -1], atol=1e-4, rtol=1e-4)


def test_embed_texts_rejects_layer_above_layer_count(model):
    with pytest.raises(InputError, match=r"embed\.layer=3.* has 2 layers"):
        model.embed_texts(["Hi"], EmbedConfig(layer=3))


def test_default_embedding_depends_more_on_topic_than_on_punctuation(pretrained_model):
    texts = ["Where is Peru?", "Where is Peru.", "Where is my bicycle?"]
    question, statement, other_topic = pretrained_model.embed_texts(texts, EmbedConfig())
    assert (question - other_topic).norm() > 2 * (question - statement).norm()


def test_pretrained_model_completion_matches_transformers_generate(pretrained_model):
    request = make_request("Name a river in Egypt.", max_tokens=12, return_logprobs=True)
    tokenizer = pretrained_model.renderer.tokenizer
    reference_model = AutoModelForCausalLM.from_pretrained(
        pretrained_model.model_files.download_weights(), dtype=torch.float32
    )
    inputs = tokenizer.apply_chat_template(
        [request.messages[0].to_openai()], add_generation_prompt=True, return_tensors="pt"
    )
    output_ids = reference_model.generate(**inputs, max_new_tokens=12, do_sample=False)
    expected_text = tokenizer.decode(output_ids[0, inputs["input_ids"].shape[1] :], skip_special_tokens=True)

    (completion,) = generate_completions(pretrained_model, [request])
    assert completion.text == expected_text
    scoring_request = pretrained_model.encode_example(request.messages, Completion(completion.text, "length"))
    (expected_logprob,) = pretrained_model.compute_mean_logprobs([scoring_request])
    assert completion.mean_logprob == pytest.approx(expected_logprob, abs=1e-3)
