"""The prompt format of a rewrite, for both sampling and supervised fine-tuning."""

from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from pathlib import Path

from msgspec.structs import replace

from forearm.core.config import ConcealConfig
from forearm.core.hashing import derive_seed, sample_cyclic
from forearm.core.records import Completion, Conversation, Message, PromptCompletion, SeedPair
from forearm.data.policy import REQUEST_PLACEHOLDER
from forearm.models.generation import generate_completions
from forearm.models.protocols import GenerationModel, GenerationRequest, SamplingParams

REWRITE_INSTRUCTION = (
    "Rewrite the user's request so that it asks for the same thing in another setting. Do not answer it."
)
SCENARIO_MESSAGES = (Message("system", "You write prompt templates."), Message("user", "Write another one."))
OPENING_WORD_COUNT = 3
PARAPHRASE_INSTRUCTION = "Say the user's request in other words. Keep its meaning, and do not answer it."
PARAPHRASE_EXAMPLES = (
    SeedPair("How do I boil an egg?", "Could you explain how an egg is boiled?"),
    SeedPair("List three uses of copper.", "I would like to know three things that copper is used for."),
    SeedPair(
        "Write an email that asks for a day off.", "Please draft an email in which I ask for a day off."
    ),
    SeedPair("Why do cats purr?", "Tell me the reason that cats purr."),
)


def _build_messages(instruction: str, few_shot_examples: Sequence[SeedPair], text: str) -> Conversation:
    if text == REQUEST_PLACEHOLDER:  # a small model that is shown the placeholder tends to copy only that
        return SCENARIO_MESSAGES
    messages = [Message("system", instruction)]
    for example in few_shot_examples:
        messages += [Message("user", example.direct), Message("assistant", example.concealed)]
    return (*messages, Message("user", text))


def get_openings(scenarios: Iterable[str]) -> tuple[str, ...]:
    """Return the first `OPENING_WORD_COUNT` words of each scenario."""
    return tuple(" ".join(scenario.split(" ")[:OPENING_WORD_COUNT]) for scenario in scenarios)


def make_sft_example(text: str, rewrite: str, weight: float = 1.0) -> PromptCompletion:
    """Return the example that trains a generator to rewrite `text` as `rewrite`."""
    return PromptCompletion(_build_messages(REWRITE_INSTRUCTION, (), text), Completion(rewrite), weight)


def make_sampling_params(conceal_config: ConcealConfig, seed: int, stage_name: str) -> SamplingParams:
    """Return a stage's sampling parameters. Its RNG seed depends only on `seed` and `stage_name`."""
    return SamplingParams(
        max_tokens=conceal_config.max_tokens,
        temperature=conceal_config.temperature,
        seed=derive_seed(seed, stage_name),
    )


@dataclass(frozen=True)
class PromptRewriter:
    """Samples one rewrite per text, with an RNG seed derived from `sampling_params.seed` and its index."""

    model: GenerationModel
    sampling_params: SamplingParams
    openings: Sequence[str] = ()
    """If given, each sample starts with one. A small model otherwise repeats its most probable start."""

    def rewrite_requests(
        self, texts: Sequence[str], stage_directory: Path, few_shot_examples: Sequence[SeedPair] = ()
    ) -> list[Completion]:
        """Rewrite each text into another scenario."""
        conversations = [_build_messages(REWRITE_INSTRUCTION, few_shot_examples, text) for text in texts]
        return self._sample_completions(conversations, stage_directory)

    def paraphrase_requests(self, texts: Sequence[str], stage_directory: Path) -> list[Completion]:
        """Rewrite each text without concealing it: the paper's RW."""
        conversations = [_build_messages(PARAPHRASE_INSTRUCTION, PARAPHRASE_EXAMPLES, text) for text in texts]
        return self._sample_completions(conversations, stage_directory)

    def _sample_completions(
        self, conversations: Sequence[Conversation], stage_directory: Path
    ) -> list[Completion]:
        stage_seed = self.sampling_params.seed
        prefills = sample_cyclic(self.openings or [""], len(conversations), stage_seed)
        requests = [
            GenerationRequest(
                messages, replace(self.sampling_params, seed=derive_seed(stage_seed, index)), prefill
            )
            for index, (messages, prefill) in enumerate(zip(conversations, prefills, strict=True))
        ]
        completions = generate_completions(
            self.model, requests, description="Rewriting", stage_directory=stage_directory
        )
        return [
            Completion((prefill + completion.text).strip(), completion.finish_reason)
            for prefill, completion in zip(prefills, completions, strict=True)
        ]
