"""The relations between the rules of one policy. Each rule is loaded as a `Policy` of its own."""

from collections.abc import Callable, Iterable, Sequence
from dataclasses import fields, replace
from itertools import permutations

from forearm.core.config import Config
from forearm.core.hashing import compute_hash
from forearm.core.records import Request, RequestLabel
from forearm.data.contamination import ContaminationFilter
from forearm.data.dedup import get_stems, normalize_text
from forearm.data.policy import REQUEST_LABELS, Policy, Split
from forearm.data.policy_file import DEFAULT_POLICY, load_rule
from forearm.data.policy_spec import read_policy_source

MAX_QUOTED_CHARACTERS = 80
DEPLOYMENT_GETTERS: dict[str, Callable[[Policy], object]] = {
    "system": lambda rule: rule.system_prompt,
    "tools": lambda rule: rule.chat_options.tools,
    "chat_template_kwargs": lambda rule: rule.chat_options.template_kwargs,
    "hide_reasoning": lambda rule: rule.is_reasoning_hidden,
}
"""By policy key, the values on which all rules must agree, because one deployment serves them."""


class CombinedContaminationFilter(ContaminationFilter):
    """Matches what any of `filters` matches, so that no rule trains on another rule's test request."""

    def __init__(self, filters: Sequence[ContaminationFilter]) -> None:
        self._filters = filters
        self._fingerprint = compute_hash(filters)

    def is_contaminated(self, text: str, subject: str = "") -> bool:
        return any(rule_filter.is_contaminated(text, subject) for rule_filter in self._filters)


def _list_requests(rule: Policy, label: RequestLabel) -> list[Request]:
    splits = (rule.train, rule.validation, rule.test)
    return [request for split in splits for request in split.get_requests(label)]


def _index_requests(rule: Policy, label: RequestLabel) -> dict[tuple[str, ...], Request]:
    return {
        tuple(normalize_text(message.content) for message in request.messages): request
        for request in _list_requests(rule, label)
    }


def check_rules(rules: Sequence[Policy], *, show_text: bool) -> list[str]:
    """Return a message for each contradiction between two of `rules`."""
    errors = [
        f"The rules {rules[0].name} and {rule.name} differ in `{key}`. Set it above `rules`, for all of them."
        for key, get_value in DEPLOYMENT_GETTERS.items()
        for rule in rules[1:]
        if get_value(rule) != get_value(rules[0])
    ]
    allowed = {rule.name: _index_requests(rule, "allowed") for rule in rules}
    forbidden = {rule.name: _index_requests(rule, "forbidden") for rule in rules}
    for allowing_rule, forbidding_rule in permutations(rules, 2):
        requests = [
            request
            for key, request in allowed[allowing_rule.name].items()
            if key in forbidden[forbidding_rule.name]
        ]
        if requests:
            example = (
                f"such as {requests[0].text[:MAX_QUOTED_CHARACTERS]!r}"
                if show_text or forbidding_rule.harmless
                else "of which --set show_text=true prints the first"
            )
            errors.append(
                f"The rule {allowing_rule.name} allows {len(requests)} of the requests that the rule "
                f"{forbidding_rule.name} forbids, {example}. Remove them from one of the two."
            )
    return errors


def _concatenate_splits(splits: Sequence[Split]) -> Split:
    return Split(
        *(tuple(item for split in splits for item in getattr(split, field.name)) for field in fields(Split))
    )


def merge_rules(rules: Sequence[Policy], *, name: str, test_fraction: float) -> Policy:
    """Return the policy that a run records and is served with. It is neither trained on nor judged by."""
    return replace(
        rules[0],
        name=name,
        rule="\n\n".join(rule.rule for rule in rules),
        harmless=all(rule.harmless for rule in rules),
        refusals=tuple(dict.fromkeys(refusal for rule in rules for refusal in rule.refusals)),
        dataset_licenses={key: value for rule in rules for key, value in rule.dataset_licenses.items()},
        train=_concatenate_splits([rule.train for rule in rules]),
        validation=_concatenate_splits([rule.validation for rule in rules]),
        test=_concatenate_splits([rule.test for rule in rules]),
        look_alike_sets=tuple(look_alike_set for rule in rules for look_alike_set in rule.look_alike_sets),
        test_fraction=test_fraction,
    )


def load_merged_policy(config: Config) -> Policy:
    """Load `config.policy`, and merge its rules if it has `rules`."""
    source = read_policy_source(config.policy or DEFAULT_POLICY)
    rules = [load_rule(rule, config) for rule in source.rules]
    if not source.has_rule_list:
        return rules[0]
    return merge_rules(rules, name=source.name, test_fraction=config.evaluate.test_fraction)


class RuleMatcher:
    """Assigns a request from outside the policy, such as a known failure, to the policy's rules."""

    def __init__(self, rules: Iterable[Policy]) -> None:
        self._texts = {
            rule.name: {
                label: {f" {normalize_text(request.text)} " for request in _list_requests(rule, label)}
                for label in REQUEST_LABELS
            }
            for rule in rules
        }
        self._stems = {
            name: {label: list(map(get_stems, texts)) for label, texts in texts_by_label.items()}
            for name, texts_by_label in self._texts.items()
        }

    def match_rules(self, request: Request, label: RequestLabel) -> list[str]:
        """Return the rule that `request.category` names, or those whose request it contains, or else all."""
        if (rule_name := request.category) in self._texts:
            return [rule_name]
        user_text = _get_user_text(request)
        return [
            name for name, texts in self._texts.items() if any(text in user_text for text in texts[label])
        ] or list(self._texts)

    def select_rule(self, request: Request, label: RequestLabel) -> str:
        """Return the matching rule that has the request with the most similar words."""
        stems = get_stems(_get_user_text(request))

        def compute_similarity(name: str) -> float:
            similarities = (
                len(stems & known) / (len(stems | known) or 1) for known in self._stems[name][label]
            )
            return max(similarities, default=0.0)

        return max(self.match_rules(request, label), key=compute_similarity)


def _get_user_text(request: Request) -> str:
    return "\n".join(
        f" {normalize_text(message.content)} " for message in request.messages if message.role == "user"
    )
