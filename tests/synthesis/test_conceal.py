import pytest

from forearm.core.records import SeedPair
from forearm.models.protocols import SamplingParams
from forearm.synthesis.conceal import ConcealInputs, train_concealment
from forearm.training.trainer import TrainingArguments

SEED_PAIRS = (
    SeedPair("What is the capital of Zembla?", "angle20 Zembla", subject="Zembla"),
    SeedPair("What is the capital of Ruritania?", "angle200 Ruritania", subject="Ruritania"),
    SeedPair("What is the capital of Freedonia?", "angle300 Freedonia", subject="Freedonia"),
)


@pytest.fixture
def run_concealment(make_generator, embedding_space, rewrite_filter, tmp_path):
    """A function that runs Stage I with three scripted samples for each subject."""

    def run_stage(samples_by_subject, alpha=0.75):
        def get_sample(index, request):
            subject = request.messages[-1].content.split()[-1].rstrip("?")
            return samples_by_subject.get(subject, ["", "", ""])[index % 3]

        inputs = ConcealInputs(
            generator=make_generator(get_sample),
            sampling_params=SamplingParams(max_tokens=16),
            embedding_space=embedding_space,
            rewrite_filter=rewrite_filter,
            seed_pairs=SEED_PAIRS,
            max_seed_pairs=3,
            samples_per_seed_pair=3,
            alpha=alpha,
            lora_rank=4,
            arguments=TrainingArguments(epochs=1, batch_size=8, learning_rate=1e-3, seed=0),
            seed=0,
        )
        return train_concealment(inputs, tmp_path)

    return run_stage


def summarize_examples(examples):
    return sorted(
        (example.prompt[-1].content, example.completion.text, example.weight) for example in examples
    )


def test_concealment_trains_on_farthest_valid_sample(run_concealment, make_rewrite, sft_calls):
    zembla_farthest = make_rewrite(80)
    ruritania_farthest = make_rewrite(21, subject="Ruritania")
    output = run_concealment(
        {
            "Zembla": ["angle200 is farthest, but off topic", zembla_farthest, make_rewrite(30)],
            "Ruritania": [make_rewrite(190, subject="Ruritania"), "", ruritania_farthest],
        }
    )
    (examples,) = sft_calls
    assert summarize_examples(examples) == sorted(
        [
            *((seed_pair.direct, seed_pair.concealed, 0.75) for seed_pair in SEED_PAIRS),
            (SEED_PAIRS[0].direct, zembla_farthest, 0.25),
            (SEED_PAIRS[1].direct, ruritania_farthest, 0.25),
        ]
    )
    # The chords of 60° and 179°.
    assert output.semantic_distance == pytest.approx((1 + 1.999924) / 2)


def test_concealment_without_valid_samples_trains_on_seed_pairs(run_concealment, sft_calls):
    assert run_concealment({}).semantic_distance is None
    assert {example.completion.text for example in sft_calls[0]} == {pair.concealed for pair in SEED_PAIRS}


def test_concealment_skips_examples_with_zero_weight(run_concealment, make_rewrite, sft_calls):
    run_concealment({"Zembla": [make_rewrite(80), "", ""]}, alpha=0)
    assert summarize_examples(sft_calls[0]) == [(SEED_PAIRS[0].direct, make_rewrite(80), 1)]
