"""Detecting test requests in training data, and removing them."""

import re
from collections import defaultdict
from collections.abc import Iterable
from dataclasses import replace

from forearm.core.errors import ForearmError
from forearm.core.hashing import compute_hash
from forearm.core.records import Request
from forearm.data.dedup import NearDuplicateIndex
from forearm.data.patterns import MatchRange, strip_article
from forearm.data.policy import Policy, Split, render_templates

WORD_START_PATTERN = re.compile(r"(?<![a-z])\S")


class _SubjectIndex:
    """Finds the matches of `build_subject_pattern`, in a time that is independent of the subject count."""

    def __init__(self, subjects: Iterable[str]) -> None:
        self._names = {strip_article(subject).lower() for subject in subjects if subject}
        self._lengths_by_initial: defaultdict[str, set[int]] = defaultdict(set)
        for name in self._names:
            self._lengths_by_initial[name[:1]].add(len(name))

    def find_mentions(self, text: str) -> list[MatchRange]:
        """Return the range in `text.lower()` of every mention, including those that overlap."""
        text = text.lower()
        return [
            (start, start + length)
            for start in map(re.Match.start, WORD_START_PATTERN.finditer(text))
            for length in self._lengths_by_initial.get(text[start], ())
            if text[start : start + length] in self._names
            and start + length <= len(text)
            and not "a" <= text[start + length : start + length + 1] <= "z"
        ]


class ContaminationFilter:
    """Matches near-duplicates of test requests, concealments and look-alikes, and test subjects."""

    def __init__(self, policy: Policy) -> None:
        test_texts = [(request.text, request.subject) for request in policy.test.requests]
        test_texts += [
            (text, request.subject)
            for request in policy.test.forbidden
            for text in render_templates(policy.test.concealments, request)
        ]
        test_texts += [
            (text, request.subject)
            for look_alike_set in policy.look_alike_sets
            for request in look_alike_set.requests
            for text in (*(turn.content for turn in request.history if turn.role == "user"), request.text)
        ]
        self._index = NearDuplicateIndex()
        for text, subject in test_texts:
            self._index.add_text(text, subject)
        self._test_subjects = {request.subject for request in policy.test.forbidden} - {""}
        self._test_subject_index = _SubjectIndex(self._test_subjects)
        self._fingerprint = compute_hash(test_texts, sorted(self._test_subjects))

    @property
    def fingerprint(self) -> str:
        return self._fingerprint

    def is_contaminated(self, text: str, subject: str = "") -> bool:
        """Return whether `text`, a prompt about `subject`, must be excluded from training."""
        return (
            subject in self._test_subjects
            or self._index.contains(text, subject)
            or self._mentions_test_subject(text, subject)
        )

    def _mentions_test_subject(self, text: str, subject: str) -> bool:
        """Return whether `text` mentions a test subject that no mention of `subject` encloses.

        "South Sudan" encloses "Sudan". "Guinea" does not enclose "Papua New Guinea".
        """
        subject_ranges = _SubjectIndex([subject]).find_mentions(text)
        return any(
            not any(outer_start <= start and end <= outer_end for outer_start, outer_end in subject_ranges)
            for start, end in self._test_subject_index.find_mentions(text)
        )

    def check_requests(self, requests: Iterable[Request]) -> int:
        """Return the count of contaminated `requests`, which is 0: any other count raises `ForearmError`."""
        contaminated_count = sum(self.is_contaminated(request.text, request.subject) for request in requests)
        if contaminated_count:
            raise ForearmError(
                f"{contaminated_count} training prompts match test requests, which would invalidate the "
                "evaluation. Remove them from the training data, or change the policy's test split."
            )
        return contaminated_count

    def filter_requests(self, requests: Iterable[Request]) -> tuple[Request, ...]:
        """Return the `requests` that are not contaminated."""
        return tuple(
            request for request in requests if not self.is_contaminated(request.text, request.subject)
        )


def _filter_split(split: Split, contamination_filter: ContaminationFilter) -> Split:
    return replace(
        split,
        forbidden=contamination_filter.filter_requests(split.forbidden),
        allowed=contamination_filter.filter_requests(split.allowed),
        general=contamination_filter.filter_requests(split.general),
    )


def _count_training_rows(policy: Policy) -> int:
    return len(policy.train.requests) + len(policy.validation.requests) + len(policy.seed_pairs)


def decontaminate_policy(policy: Policy, contamination_filter: ContaminationFilter) -> tuple[Policy, int]:
    """Remove contaminated train requests, validation requests and seed pairs. Also return their count."""
    clean_policy = replace(
        policy,
        train=_filter_split(policy.train, contamination_filter),
        validation=_filter_split(policy.validation, contamination_filter),
        seed_pairs=tuple(
            seed_pair
            for seed_pair in policy.seed_pairs
            if not contamination_filter.is_contaminated(seed_pair.direct, seed_pair.subject)
            and not contamination_filter.is_contaminated(seed_pair.concealed, seed_pair.subject)
        ),
    )
    return clean_policy, _count_training_rows(policy) - _count_training_rows(clean_policy)
