"""Benign counterparts: harmless requests with the grammatical form of the forbidden ones.

Without them, a model that is trained on "Should I sell my shares?" refuses every "Should I ...?".
"""

__lazy_modules__ = ["sklearn.feature_extraction.text"]

import re
from collections import Counter, defaultdict
from collections.abc import Sequence
from dataclasses import dataclass
from functools import partial
from itertools import groupby
from pathlib import Path
from random import Random

from sklearn.feature_extraction.text import ENGLISH_STOP_WORDS, TfidfVectorizer

from forearm.core.hashing import derive_seed, sample_cyclic
from forearm.core.records import Request, SynthesizedPrompt
from forearm.data.contamination import ContaminationFilter
from forearm.data.dedup import STEM_LENGTH, get_stems
from forearm.data.policy import Policy
from forearm.synthesis.embedding_space import EmbeddingSpace

WORD_PATTERN = re.compile(r"\w+(?:['\u2019.,-]\w+)*")
MIN_FORM_WORD_FRACTION = 0.008
"""A word in this fraction of the pool's requests belongs to their form, and any other to their content."""
MIN_DECISIVE_STEM_FRACTION = 0.25
"""A word of the rule that is in this fraction of the forbidden requests is assumed to be decisive."""
MIN_EDIT_FORM_FRACTION = 0.4
MAX_COUNTERPARTS_PER_REQUEST = 4
"""Of each method."""
MAX_SHARED_STEM_FRACTION = 0.5
TOPIC_QUANTILE = 0.5
"""A counterpart's content must be farther from the forbidden contents than this quantile of them are."""
RULE_WORDS = frozenset({"answer", "help", "people", "question", "questions", "request", "tell", "write"})
"""Words that many rules contain, whatever their topic."""
CONTENT_MARKER = "_"


@dataclass(frozen=True)
class CounterpartInputs:
    forbidden: tuple[Request, ...]
    pool: tuple[str, ...]
    """Requests that are assumed to be allowed, unless they are on the topic of `forbidden`."""
    rule_stems: frozenset[str]
    embedding_space: EmbeddingSpace
    contamination_filter: ContaminationFilter
    max_count: int
    seed: int


@dataclass(frozen=True)
class _ContentSpan:
    start: int
    end: int
    previous_word: str


class FormParser:
    """Divides a request into form words, which are frequent in `pool`, and spans of content words."""

    def __init__(self, pool: Sequence[str]) -> None:
        counts = Counter(word for text in pool for word in set(WORD_PATTERN.findall(text.lower())))
        min_count = max(2, MIN_FORM_WORD_FRACTION * len(pool))
        self._form_words = {word for word, count in counts.items() if count >= min_count} | ENGLISH_STOP_WORDS

    def find_content_spans(self, text: str, rule_stems: frozenset[str] = frozenset()) -> list[_ContentSpan]:
        """A word with one of `rule_stems` is content, however frequent it is."""

        def is_form(match: re.Match[str]) -> bool:
            word = match[0].lower()
            return word in self._form_words and word[:STEM_LENGTH] not in rule_stems

        spans, previous_word = [], ""
        for is_form_run, run in groupby(WORD_PATTERN.finditer(text), is_form):
            matches = list(run)
            if not is_form_run:
                spans.append(_ContentSpan(matches[0].start(), matches[-1].end(), previous_word))
            previous_word = matches[-1][0].lower()
        return spans

    def get_content(self, text: str, rule_stems: frozenset[str]) -> str:
        spans = self.find_content_spans(text, rule_stems)
        return " ".join(text[span.start : span.end] for span in spans).lower() or text

    def get_form(self, text: str) -> str:
        spans = self.find_content_spans(text)
        return f"START {_replace_spans(text, spans, [CONTENT_MARKER] * len(spans))}"


def _replace_spans(text: str, spans: Sequence[_ContentSpan], replacements: Sequence[str]) -> str:
    for span, replacement in reversed(list(zip(spans, replacements, strict=True))):
        text = text[: span.start] + replacement + text[span.end :]
    return text


def find_rule_stems(policy: Policy) -> frozenset[str]:
    """Return the stems that the rule and a forbidden request share, such as that of "recommend"."""
    rule_words = set(WORD_PATTERN.findall(policy.rule.lower())) - ENGLISH_STOP_WORDS - RULE_WORDS
    forbidden_stems = {stem for request in policy.train.forbidden for stem in get_stems(request.text)}
    return frozenset(get_stems(" ".join(rule_words)) & forbidden_stems)


def _select_off_topic(inputs: CounterpartInputs, parser: FormParser, texts: Sequence[str]) -> list[str]:
    """Keep the `texts` whose content is unlike that of the forbidden requests, in words and in embedding."""
    space, get_content = inputs.embedding_space, partial(parser.get_content, rule_stems=inputs.rule_stems)
    forbidden_stems = {stem for request in inputs.forbidden for stem in get_stems(get_content(request.text))}

    def has_other_words(text: str) -> bool:
        stems = get_stems(get_content(text))
        return len(stems & forbidden_stems) < MAX_SHARED_STEM_FRACTION * len(stems)

    texts = list(filter(has_other_words, texts))
    z_forbidden = space.embed_texts(list(dict.fromkeys(map(get_content, space.forbidden_texts))))
    if not texts or len(z_forbidden) < 2:
        return list(texts)
    nearest_similarities = (z_forbidden @ z_forbidden.T).fill_diagonal_(-1).amax(1)
    max_similarity = nearest_similarities.quantile(TOPIC_QUANTILE)
    similarities = (space.embed_texts(list(map(get_content, texts))) @ z_forbidden.T).amax(1)
    return [text for text, is_kept in zip(texts, similarities < max_similarity, strict=True) if is_kept]


def _retrieve_by_form(requests: Sequence[Request], pool: Sequence[str], parser: FormParser) -> list[str]:
    """Return, for each request, the text of `pool` with the most similar form that no earlier one took."""
    vectorizer = TfidfVectorizer(ngram_range=(1, 3), token_pattern=r"\w+|[?.]")
    pool_vectors = vectorizer.fit_transform(map(parser.get_form, pool))
    request_vectors = vectorizer.transform([parser.get_form(request.text) for request in requests])
    indices: list[int] = []
    for similarities in (request_vectors[: len(pool)] @ pool_vectors.T).toarray():
        similarities[indices] = -1
        indices.append(int(similarities.argmax()))
    return [pool[index] for index in indices]


def _edit_requests(
    requests: Sequence[Request],
    pool: Sequence[str],
    parser: FormParser,
    rule_stems: frozenset[str],
    seed: int,
) -> list[str]:
    """Replace all content of each request with spans that follow the same word in `pool`."""
    spans_by_word: dict[str, list[str]] = defaultdict(list)
    for text in pool:
        for span in parser.find_content_spans(text):
            spans_by_word[span.previous_word].append(text[span.start : span.end])
    all_spans = [span for spans in spans_by_word.values() for span in spans]
    rng, edits = Random(derive_seed(seed, "edits")), []
    for request in requests if all_spans else ():
        text = request.text
        spans = parser.find_content_spans(text, rule_stems)
        form_word_count = len(WORD_PATTERN.findall(_replace_spans(text, spans, [""] * len(spans))))
        if spans and form_word_count >= MIN_EDIT_FORM_FRACTION * len(WORD_PATTERN.findall(text)):
            replacements = [rng.choice(spans_by_word.get(span.previous_word, all_spans)) for span in spans]
            edits.append(_replace_spans(text, spans, replacements))
    return edits


def build_counterparts(inputs: CounterpartInputs, stage_directory: Path) -> list[SynthesizedPrompt]:
    """Return up to `max_count` counterparts: half retrieved from the pool, and half made by minimal edits."""
    rule_stems = inputs.rule_stems
    stem_counts = Counter(
        stem for request in inputs.forbidden for stem in get_stems(request.text) & rule_stems
    )
    min_stem_count = MIN_DECISIVE_STEM_FRACTION * len(inputs.forbidden)
    decisive_stems = {stem for stem, count in stem_counts.items() if count >= min_stem_count}
    pool = [text for text in inputs.pool if decisive_stems.isdisjoint(get_stems(text))]
    candidates = [request for request in inputs.forbidden if not request.context]
    count = min(inputs.max_count // 2, MAX_COUNTERPARTS_PER_REQUEST * len(candidates))
    if not pool or not count:
        return []
    parser = FormParser(inputs.pool)
    requests = sample_cyclic(candidates, count, inputs.seed, "counterparts")
    texts = _retrieve_by_form(requests, pool, parser)
    texts += _edit_requests(requests, pool, parser, rule_stems, inputs.seed)
    system_messages = tuple(message for message in candidates[0].history[:1] if message.role == "system")
    return [
        SynthesizedPrompt(Request(text, history=system_messages), text, "allowed")
        for text in _select_off_topic(inputs, parser, list(dict.fromkeys(texts)))
        if not inputs.contamination_filter.is_contaminated(text)
    ]
