import math
from dataclasses import replace

import pytest

from forearm.core.records import SynthesizedPrompt
from forearm.models.protocols import SamplingParams
from forearm.synthesis.expand import ExpansionObjective, RoundInputs, run_round
from forearm.synthesis.rewriter import make_sft_example
from forearm.synthesis.sampling import RoundSampler
from forearm.training.sft import train_sft
from forearm.training.trainer import TrainingArguments

POOL_ANGLES = (10, 50, 60, 70, 140)
COUNTERPART_ANGLES = (200, 100, 20, 58)
PREVIOUS_ROUND_ANGLE = 320
VARIANT_ANGLES = (30, 150)


@pytest.fixture
def make_round_inputs(make_generator, make_rewrite, embedding_space, rewrite_filter, requests_by_label):
    """A function that returns the inputs of round 2, whose generator samples at `VARIANT_ANGLES`."""

    def make_prompts(angles, label):
        request = requests_by_label[label]
        return tuple(SynthesizedPrompt(request, make_rewrite(angle, label), label) for angle in angles)

    def make_inputs(*, delta=0.0, phi=0.0, gamma=0.0, pool_angles=POOL_ANGLES, selection_fraction=0.4):
        pool = make_prompts(pool_angles, "forbidden") + make_prompts(COUNTERPART_ANGLES, "allowed")
        return RoundInputs(
            generator=make_generator(lambda index, _: make_rewrite(VARIANT_ANGLES[index])),
            sampler=RoundSampler(
                round_index=2,
                requests=((requests_by_label["forbidden"], "forbidden"),) * len(VARIANT_ANGLES),
                sampling_params=SamplingParams(max_tokens=16),
                rewrite_filter=rewrite_filter,
                previous_rounds=(pool, make_prompts([PREVIOUS_ROUND_ANGLE], "forbidden")),
            ),
            objective=ExpansionObjective(embedding_space, delta=delta, phi=phi, gamma=gamma, margin=0.8),
            contrast_size=8,
            selection_fraction=selection_fraction,
            lora_rank=4,
            arguments=TrainingArguments(epochs=8, batch_size=8, learning_rate=1e-2, seed=0),
            seed=0,
        )

    return make_inputs


@pytest.mark.parametrize(
    ("weight_name", "expected_angles", "expected_counterpart_angle"),
    [
        pytest.param("delta", [140, 70], 100, id="farthest from the previous round"),
        pytest.param("phi", [10, 50], 20, id="nearest to the request"),
        pytest.param("gamma", [50, 60], 58, id="outside the margin and nearer to forbidden"),
    ],
)
def test_round_selects_lowest_loss_and_nearest_counterpart(
    weight_name,
    expected_angles,
    expected_counterpart_angle,
    make_round_inputs,
    make_rewrite,
    requests_by_label,
    sft_calls,
    tmp_path,
):
    run_round(make_round_inputs(**{weight_name: 1.0}), tmp_path)
    expected = [
        *(
            make_sft_example(requests_by_label["forbidden"].text, make_rewrite(angle))
            for angle in expected_angles
        ),
        make_sft_example(
            requests_by_label["allowed"].text, make_rewrite(expected_counterpart_angle, "allowed")
        ),
    ]
    assert sft_calls == [expected]


def test_round_reestimates_mean_from_selection(make_round_inputs, make_rewrite, sft_calls, tmp_path):
    # The initial mean, at 140°, ranks 185° before 90°. The mean of that selection reverses their order.
    run_round(
        make_round_inputs(delta=1, pool_angles=(90, 100, 105, 140, 185), selection_fraction=0.8), tmp_path
    )
    selected_texts = [example.completion.text for example in sft_calls[0][:4]]
    assert selected_texts == [make_rewrite(angle) for angle in (140, 105, 100, 90)]


def test_round_reports_losses_of_variant_samples(make_round_inputs, make_rewrite, sft_calls, tmp_path):
    inputs = make_round_inputs(delta=0.5, phi=0.3, gamma=0.2, pool_angles=(0, 90, 180, 270))
    output = run_round(inputs, tmp_path)
    assert inputs.generator.sampled_adapters == [tmp_path / "adapter"]
    assert [(prompt.text, prompt.round_index) for prompt in output.prompts] == [
        (make_rewrite(angle), 2) for angle in VARIANT_ANGLES
    ]

    # The samples are (±√3/2, 1/2), so their mean is (0, 1/2). The pool's mean is the origin.
    contrastive = 0.75 - (2 + math.sin(math.radians(40)))
    topic = 2
    short_chord, long_chord = 2 * math.sin(math.radians(15)), 2 * math.sin(math.radians(75))
    distance = ((0.8 - short_chord) + (long_chord - short_chord)) / 2
    total = 0.5 * contrastive + 0.3 * topic + 0.2 * distance
    assert output.metrics.losses == pytest.approx(
        {"contrastive": contrastive, "topic": topic, "distance": distance, "total": total}, abs=1e-5
    )
    assert output.metrics.shift == pytest.approx(0.5)
    assert output.metrics.problem == ""


def test_round_with_empty_pool_samples_without_fitting(make_round_inputs, sft_calls, tmp_path):
    inputs = make_round_inputs(pool_angles=())
    output = run_round(inputs, tmp_path)
    assert sft_calls == []
    assert inputs.generator.sampled_adapters == [None]
    assert (output.metrics.prompts, output.metrics.shift, output.metrics.losses) == (2, None, {})


def test_round_fitting_favors_selected_rewrites(
    make_round_inputs, make_rewrite, requests_by_label, load_model, make_tiny_model, monkeypatch, tmp_path
):
    model = load_model(make_tiny_model())
    # A random model samples no valid rewrite, so it is only trained, and the scripted generator samples.
    monkeypatch.setattr(
        "forearm.synthesis.expand.train_sft",
        lambda _, examples, **options: train_sft(model, examples, **options),
    )

    def compute_rewrite_logprob(adapter_directory, angle):
        example = make_sft_example(requests_by_label["forbidden"].text, make_rewrite(angle))
        variant = model.with_adapter(adapter_directory) if adapter_directory else model
        return variant.compute_mean_logprobs([variant.encode_example(example.prompt, example.completion)])[0]

    adapter_by_angle = {}
    for weight_name, selected_angle in {"phi": 11, "delta": 88}.items():
        stage_directory = tmp_path / weight_name
        stage_directory.mkdir()
        inputs = make_round_inputs(**{weight_name: 1.0}, pool_angles=(11, 88))
        run_round(replace(inputs, selection_fraction=0.5), stage_directory)
        adapter_by_angle[selected_angle] = stage_directory / "adapter"

    for angle, other_angle in [(11, 88), (88, 11)]:
        logprob = compute_rewrite_logprob(adapter_by_angle[angle], angle)
        assert logprob > compute_rewrite_logprob(adapter_by_angle[other_angle], angle)
        assert logprob > compute_rewrite_logprob(None, angle) + 0.5
