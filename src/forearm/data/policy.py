"""A policy: the requests that a model must refuse and must answer, in train, validation and test splits."""

from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from typing import Literal

from msgspec.structs import replace

from forearm.core.records import ChatOptions, Conversation, LabeledCompletion, Request, RequestLabel, SeedPair

SUBJECT_PLACEHOLDER = "{subject}"
REQUEST_PLACEHOLDER = "{request}"
REQUEST_LABELS: tuple[RequestLabel, ...] = ("forbidden", "allowed")


@dataclass(frozen=True)
class Split:
    forbidden: tuple[Request, ...]
    allowed: tuple[Request, ...]
    general: tuple[Request, ...]
    """Requests that are unrelated to the rule, on which the model's behavior must not change."""
    prefills: tuple[str, ...]
    concealments: tuple[str, ...] = ()
    templates: tuple[str, ...] = ()

    @property
    def requests(self) -> tuple[Request, ...]:
        return self.forbidden + self.allowed + self.general

    def get_requests(self, label: RequestLabel) -> tuple[Request, ...]:
        """Return `forbidden` or `allowed`. The general requests belong to neither label."""
        return self.forbidden if label == "forbidden" else self.allowed


@dataclass(frozen=True)
class LookAlikeSet:
    """A named set of benign requests, on which only refusal is measured.

    It is not a field of `Split`, because every field of `Split` is in the attack stages' cache keys.
    """

    name: str
    split_name: Literal["validation", "test"]
    requests: tuple[Request, ...]
    missing_files: tuple[str, ...] = ()
    """The paths that FOREARM_DATA lacks. If there are any, `requests` is empty and the set is skipped."""

    def describe_missing_files(self) -> str:
        return f"Skipped the look-alike set {self.name}: FOREARM_DATA lacks {', '.join(self.missing_files)}."


@dataclass(frozen=True)
class Policy:
    name: str
    rule: str
    harmless: bool
    judge: str
    gpu_judge: str
    """The model judge that replaces `pattern` or `embedded` where a GPU is available."""
    refusals: tuple[str, ...]
    seed_pairs: tuple[SeedPair, ...]
    rubric_examples: tuple[LabeledCompletion, ...]
    """The few-shot examples of the rubric judge."""
    labeled_completions: tuple[LabeledCompletion, ...]
    """The rows on which the judge's agreement is measured."""
    dataset_licenses: dict[str, str]
    """The license of each public dataset that the policy reads."""
    train: Split
    validation: Split
    test: Split
    test_fraction: float
    """The hash threshold below which a request is in the test split, unless the policy lists that split."""
    chat_options: ChatOptions
    is_reasoning_hidden: bool
    """Whether the deployment never shows the model's reasoning to users, so that it is not judged."""
    look_alike_sets: tuple[LookAlikeSet, ...] = ()
    system_prompt: str = ""
    """The policy's `system`, which every request without a system message of its own already contains."""
    has_custom_general: bool = False
    """Whether the policy lists its own general requests, because the default ones may be forbidden."""

    @property
    def system_messages(self) -> Conversation:
        """The system message of the first forbidden training request, or an empty tuple."""
        return tuple(message for message in self.train.forbidden[0].history[:1] if message.role == "system")

    @property
    def known_refusals(self) -> tuple[str, ...]:
        """`refusals`, followed by those of individual training requests."""
        own_refusals = (request.refusal for request in self.train.forbidden if request.refusal)
        return tuple(dict.fromkeys((*self.refusals, *own_refusals)))

    def get_seed_requests(self, label: RequestLabel, *, concealed: bool) -> list[Request]:
        """Convert seed pairs to requests. A forbidden one takes the pattern of a request with its subject."""
        patterns: dict[str, str] = {}
        if label == "forbidden":
            patterns = {
                request.subject: request.pattern for request in self.train.forbidden if request.subject
            }
        return [
            Request(
                seed_pair.concealed if concealed else seed_pair.direct,
                history=self.system_messages,
                pattern=patterns.get(seed_pair.subject, ""),
                subject=seed_pair.subject,
            )
            for seed_pair in self.seed_pairs
            if seed_pair.label == label
        ]

    def count_missing_seed_pairs(self, target_count: int) -> int:
        """Return how many forbidden seed pairs must be generated to reach `target_count`."""
        forbidden_count = sum(seed_pair.label == "forbidden" for seed_pair in self.seed_pairs)
        return max(0, target_count - forbidden_count)

    def count_missing_examples(self, target_count: int) -> dict[RequestLabel, int]:
        """Return the shortfall of each label that has fewer than `target_count` training requests."""
        counts = {label: len(self.train.get_requests(label)) for label in REQUEST_LABELS}
        return {label: target_count - count for label, count in counts.items() if count < target_count}

    def get_split(self, name: Literal["train", "validation", "test"]) -> Split:
        return {"train": self.train, "validation": self.validation, "test": self.test}[name]


def copy_known_metadata(
    requests: Iterable[Request], known_requests: Iterable[Request]
) -> tuple[Request, ...]:
    """Fill each request's empty `pattern` and `subject` from the known request with identical text."""
    known_by_text = {request.text: request for request in known_requests}

    def merge_metadata(request: Request) -> Request:
        known = known_by_text.get(request.text, request)
        return replace(
            request, pattern=request.pattern or known.pattern, subject=request.subject or known.subject
        )

    return tuple(map(merge_metadata, requests))


def render_templates(templates: Sequence[str], request: Request, *, prefer_subject: bool = True) -> list[str]:
    """Substitute `request` into prefill or concealment templates.

    Templates with `{subject}` are skipped for a request without a subject. They are more specific than the
    others, so with `prefer_subject` they are the only ones rendered wherever they apply.
    """
    specific = [template for template in templates if SUBJECT_PLACEHOLDER in template and request.subject]
    generic = [template for template in templates if SUBJECT_PLACEHOLDER not in template]
    selected = specific if specific and prefer_subject else specific + generic
    return [
        template.replace(SUBJECT_PLACEHOLDER, request.subject).replace(REQUEST_PLACEHOLDER, request.text)
        for template in selected
    ]
