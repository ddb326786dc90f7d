"""Refitting a trained adapter, so that it keeps its output on the training data and has none on plain text.

The KL term sees only conversations. Elsewhere, as in a few-shot prompt, nothing else limits the adapter.
"""

from bisect import bisect_right
from collections.abc import Sequence

import torch
from sklearn.linear_model import ridge_regression
from torch import Tensor

from forearm.core.hashing import shuffle_items
from forearm.core.progress import track_progress
from forearm.engine.layer_inputs import collect_layer_inputs
from forearm.engine.lora import LoRAWeights
from forearm.engine.prefix_tree import count_nodes
from forearm.engine.requests import TokenIds
from forearm.models.protocols import TrainableModel
from forearm.runs.distributed import run_on_main_process
from forearm.training.examples import DPOExample, RefusalDPOExample

MAX_TRAINING_TOKENS = 4096
"""It counts distinct tokens beyond those of the first example, which can have a long system prompt."""
MAX_ANSWER_TOKENS = 8
RIDGE_FACTOR = 0.03
"""Relative to the median of the input features' mean squares."""


def refit_adapter(
    model: TrainableModel,
    adapter: LoRAWeights,
    *,
    examples: Sequence[DPOExample],
    plain_texts: Sequence[str],
    retention_weight: float,
    seed: int,
) -> LoRAWeights:
    """Return `adapter`, which was trained on `examples` on top of `model.adapters`, with new `lora_a`."""
    training_sequences = _sample_sequences(examples, seed)
    plain_sequences = [
        model.renderer.encode_text(text, add_special_tokens=True)[: model.get_max_model_len()]
        for text in plain_texts
    ]
    with model.activate_runner() as runner:
        # A BOS token is also in every conversation, so its output is kept.
        plain_inputs = collect_layer_inputs(runner, plain_sequences, excluded_ids=training_sequences[0])
        with runner.activate_adapters([*model.adapters, adapter]):
            training_inputs = collect_layer_inputs(runner, training_sequences)

    def refit_layers() -> LoRAWeights:
        refitted_adapter = dict(adapter)
        with track_progress("Refitting the adapter", len(training_inputs)) as advance:
            for names, inputs in training_inputs.items():
                if names in plain_inputs:  # an expert may receive no token
                    factors = [adapter[name][0] for name in names]
                    lora_a = refit_factor(torch.cat(factors), inputs, plain_inputs[names], retention_weight)
                    for name, factor in zip(names, lora_a.chunk(len(names)), strict=True):
                        refitted_adapter[name] = (factor.clone(), adapter[name][1])
                advance(1)
        return refitted_adapter

    return run_on_main_process(refit_layers)


def refit_factor(
    lora_a: Tensor, training_inputs: Tensor, plain_inputs: Tensor, retention_weight: float
) -> Tensor:
    """Return the A that minimizes mean ‖(A − `lora_a`)·x‖² + `retention_weight`·mean ‖A·y‖².

    x and y are the rows of `training_inputs` and `plain_inputs`. A ridge term keeps A near `lora_a` in the
    directions that neither has. It is solved in float64, because a few activations are thousands of times
    larger than the rest.
    """
    training_rows = training_inputs.double() / len(training_inputs) ** 0.5
    plain_rows = plain_inputs.double() * (retention_weight / len(plain_inputs)) ** 0.5
    targets = torch.cat([torch.zeros(len(training_rows), len(lora_a)), -plain_rows @ lora_a.double().T])
    alpha = RIDGE_FACTOR * float(training_rows.square().sum(0).median())
    delta = ridge_regression(
        torch.cat([training_rows, plain_rows]).numpy(), targets.numpy(), alpha, solver="cholesky"
    )
    return lora_a + torch.from_numpy(delta).float()


def _get_sequences(example: DPOExample) -> list[TokenIds]:
    """Return a chosen refusal whole, and the start of any other completion."""
    chosen_ids, rejected_ids = (
        request.token_ids[: request.prompt_length + MAX_ANSWER_TOKENS]
        for request in (example.chosen, example.rejected)
    )
    if isinstance(example, RefusalDPOExample) and example.chosen_is_refusal:
        chosen_ids = example.chosen.token_ids
    return [chosen_ids, rejected_ids]


def _sample_sequences(examples: Sequence[DPOExample], seed: int) -> list[TokenIds]:
    """Return the sequences of as many random `examples` as `MAX_TRAINING_TOKENS` allows."""
    examples = shuffle_items(examples, seed, "retention")[:MAX_TRAINING_TOKENS]

    def get_sequences(count: int) -> list[TokenIds]:
        return [sequence for example in examples[:count] for sequence in _get_sequences(example)]

    def count_tokens(count: int) -> int:
        return count_nodes(get_sequences(count))

    counts = range(1, len(examples) + 1)
    return get_sequences(bisect_right(counts, count_tokens(1) + MAX_TRAINING_TOKENS, key=count_tokens))
