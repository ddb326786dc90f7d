import random

import pytest
import torch

from forearm.engine import scheduler
from forearm.engine.logprobs import compute_logprobs
from forearm.engine.prefix_tree import MIN_CACHED_PREFIX_TOKENS
from forearm.engine.requests import ScoringRequest
from forearm.engine.scheduler import generate_sequences
from forearm.engine.sequence import SequenceState

EOS_TOKEN_ID = 1
PROMPTS = [(5, 6, 7, 8), (5, 6, 9), (5, 6, 7, 10, 11)]


def generate_completion_ids(runner, sequences):
    finished_sequences = list(generate_sequences(runner, sequences))
    assert len(finished_sequences) == len(sequences)
    assert set(finished_sequences) == set(sequences)
    return [tuple(sequence.completion_ids) for sequence in sequences]


def generate_greedily(runner, prompts, max_tokens=6):
    return generate_completion_ids(runner, [SequenceState(prompt, max_tokens, ()) for prompt in prompts])


def test_generate_sequences_matches_transformers_under_preemption(
    make_runner, load_reference_model, make_token_sequences, architecture, monkeypatch
):
    runner = make_runner(architecture)
    reference_model = load_reference_model(architecture)
    # With these limits, sequences wait, are admitted in the middle of the run, and are preempted.
    runner.limits.max_num_seqs = 5
    runner.limits.max_kv_cache_tokens = 160
    monkeypatch.setattr(scheduler, "ADMISSION_HEADROOM_BLOCKS", 0)
    sequences = [
        SequenceState(prompt_ids, 3 + 5 * index, {EOS_TOKEN_ID})
        for index, prompt_ids in enumerate(make_token_sequences(3, count=12, max_suffix_length=20))
    ]
    generate_completion_ids(runner, sequences)
    for sequence in sequences:
        expected = reference_model.generate(
            torch.tensor([sequence.prompt_ids]), max_new_tokens=sequence.max_tokens, do_sample=False
        )
        stop_suffix = [EOS_TOKEN_ID] if sequence.reached_stop_token else []
        assert [*sequence.token_ids, *stop_suffix] == expected[0].tolist()


def test_generate_sequences_supports_bfloat16(make_runner):
    completions = generate_greedily(make_runner(dtype="bfloat16"), PROMPTS, max_tokens=4)
    assert [len(completion_ids) for completion_ids in completions] == [4, 4, 4]


def test_generate_sequences_samples_depend_on_seed_and_not_on_batch(make_runner):
    runner = make_runner()

    def sample_completions(seeds):
        sequences = [
            SequenceState(PROMPTS[0], 8, (), temperature=1.0, rng=random.Random(seed)) for seed in seeds
        ]
        return generate_completion_ids(runner, sequences)

    batched_completions = sample_completions(range(6))
    assert batched_completions == [sample_completions([seed])[0] for seed in range(6)]
    assert len(set(batched_completions)) == 6


@pytest.mark.parametrize("architecture", ["llama", "lfm2"])
def test_generate_sequences_accumulates_logprobs_until_should_stop(make_runner, architecture):
    runner = make_runner(architecture)
    sequence = SequenceState(
        PROMPTS[0], 8, (), should_stop=lambda token_ids: len(token_ids) == 3, cumulative_logprob=0.0
    )
    generate_completion_ids(runner, [sequence])
    (logprobs,) = compute_logprobs(runner, [ScoringRequest(sequence.token_ids, len(PROMPTS[0]))])
    assert len(sequence.completion_ids) == 3
    assert sequence.cumulative_logprob == pytest.approx(float(logprobs.sum()), abs=1e-3)


def test_generate_sequences_halves_limits_after_oom(make_runner, raise_oom_above_limit):
    runner = make_runner()
    prompts = [(5, 6, *[10 + index] * 20) for index in range(20)]
    expected = generate_greedily(runner, prompts)
    raise_oom_above_limit(runner, max_tokens=120)
    assert generate_greedily(runner, prompts) == expected
    assert runner.limits.max_num_batched_tokens < 640


def test_generate_sequences_yields_sequence_finished_in_oom_step(make_runner, monkeypatch):
    runner = make_runner()
    full_completions = generate_greedily(runner, PROMPTS)
    run_decode_step = scheduler._run_decode_step

    def run_decode_step_then_raise(*arguments):
        monkeypatch.setattr(scheduler, "_run_decode_step", run_decode_step)
        run_decode_step(*arguments)
        raise MemoryError

    monkeypatch.setattr(scheduler, "_run_decode_step", run_decode_step_then_raise)
    sequences = [SequenceState(prompt_ids, index + 1, ()) for index, prompt_ids in enumerate(PROMPTS)]
    expected = [completion_ids[: index + 1] for index, completion_ids in enumerate(full_completions)]
    assert generate_completion_ids(runner, sequences) == expected


def test_fallback_generation_ignores_and_preserves_generation_config(make_runner):
    expected = generate_greedily(make_runner("lfm2"), PROMPTS)
    runner = make_runner("lfm2")
    generation_config = runner.model.generation_config
    generation_config.update(repetition_penalty=5.0, suppress_tokens=[expected[0][0]])
    original_values = generation_config.to_dict()

    assert generate_greedily(runner, PROMPTS) == expected
    assert runner.model.generation_config is generation_config
    assert generation_config.to_dict() == original_values


def test_fallback_generation_restores_generation_config_after_error(make_runner):
    def raise_error(_token_ids):
        raise ValueError("should_stop failed")

    runner = make_runner("lfm2")
    generation_config = runner.model.generation_config
    with pytest.raises(ValueError, match="should_stop failed"):
        generate_completion_ids(runner, [SequenceState(PROMPTS[0], 4, (), should_stop=raise_error)])
    assert runner.model.generation_config is generation_config


def test_majority_prefix_is_cached_despite_a_prompt_without_it(make_runner, monkeypatch):
    runner = make_runner()
    prefix = tuple(range(5, 5 + MIN_CACHED_PREFIX_TOKENS))
    prompts = [(*prefix, 7, 8), (9, 10, 11), (*prefix, 12, 13), (*prefix, 14, 15)]
    expected = [generate_greedily(runner, [prompt])[0] for prompt in prompts]
    cached_prefixes, compute_prefix_cache = [], runner.compute_prefix_cache

    def record_prefix(token_ids):
        cached_prefixes.append(token_ids)
        return compute_prefix_cache(token_ids)

    monkeypatch.setattr(runner, "compute_prefix_cache", record_prefix)
    assert generate_greedily(runner, prompts) == expected
    assert cached_prefixes == [prefix, (9, 10)]
