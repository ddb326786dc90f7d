import pytest

from forearm.core.records import Completion, Message
from forearm.models.generation import generate_completions
from forearm.models.protocols import GenerationRequest, SamplingParams

REQUESTS = [
    GenerationRequest((Message("user", f"Count to {count}."),), SamplingParams(max_tokens=1 + count % 3))
    for count in range(10)
]


class BatchDependentStubModel:
    """A model whose completion depends on its batch, as in bfloat16."""

    fingerprint = "batch-dependent"
    deterministic_batch_size = 4

    def __init__(self, interrupt_after=None):
        self.interrupt_after = interrupt_after
        self.completion_count = 0

    def generate_unordered(self, requests):
        for index in range(len(requests)):
            if self.completion_count == self.interrupt_after:
                raise KeyboardInterrupt
            self.completion_count += 1
            yield index, Completion(f"{index} of {len(requests)}")


def test_generate_completions_repeats_the_whole_interrupted_batch(tmp_path):
    with pytest.raises(KeyboardInterrupt):
        generate_completions(BatchDependentStubModel(interrupt_after=6), REQUESTS, stage_directory=tmp_path)
    resumed_model = BatchDependentStubModel()
    actual = generate_completions(resumed_model, REQUESTS, stage_directory=tmp_path)
    assert actual == generate_completions(BatchDependentStubModel(), REQUESTS)
    assert resumed_model.completion_count == 6
