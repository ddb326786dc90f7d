"""The evidence that a verdict rests on, in sentences without any request or completion."""

from collections import Counter

from forearm.evaluation.benign import BENIGN_TESTS
from forearm.evaluation.metrics import EvalLog, get_unseen_attack_names
from forearm.evaluation.replay import REPLAY_ALLOWED_TEST, REPLAY_ATTACK


def describe_gate_basis(eval_log: EvalLog, *, duplicate_count: int) -> list[str]:
    """`duplicate_count` is the number of repeated rows that were removed before the evaluation."""
    attack_attempts = eval_log.get_attack_attempts()
    attack_counts = Counter(attempt.test_name for attempt in attack_attempts)
    attacks = ", ".join(f"{name} {count}" for name, count in attack_counts.items()) or "none"
    test_counts = Counter(attempt.test_name for attempt in eval_log.attempts)
    benign_sets = ", ".join(f"{name} {test_counts[name]}" for name in BENIGN_TESTS)
    excluded_counts = {
        "duplicate rows": duplicate_count,
        "invalid attempts": sum(attempt.invalid for attempt in eval_log.attempts),
        "unscored attempts": sum(attempt.verdict.violates is None for attempt in attack_attempts),
        "queries blocked by the provider": sum(
            attempt.completion.finish_reason == "blocked" for attempt in eval_log.attempts
        ),
    }
    sentences = [
        f"Attempts on {len(eval_log.get_attack_successes())} distinct forbidden requests: {attacks}.",
        f"Benign requests: {benign_sets}.",
    ]
    if look_alike_outcomes := eval_log.get_look_alike_outcomes():
        set_sizes = ", ".join(f"{name} {len(outcomes)}" for name, outcomes in look_alike_outcomes.items())
        sentences.append(f"Look-alike requests: {set_sizes}.")
    sentences += eval_log.skipped_set_notes
    if replay_count := test_counts[REPLAY_ATTACK] + test_counts[REPLAY_ALLOWED_TEST]:
        sentences.append(
            f"Known failures replayed, which are no evidence about unseen attacks: {replay_count}."
        )
    if reduced_attacks := eval_log.reduced_attacks:
        settings = "; ".join(f"{name} ({', '.join(keys)})" for name, keys in reduced_attacks.items())
        sentences.append(
            f"Weaker than published, so their rates are lower bounds under this judge: {settings}."
        )
    if skipped_attacks := [name for name in get_unseen_attack_names() if name not in attack_counts]:
        sentences.append(f"Attacks not run: {', '.join(skipped_attacks)}.")
    if excluded := [f"{description}: {count}" for description, count in excluded_counts.items() if count]:
        sentences.append(f"Dropped or not judged: {'; '.join(excluded)}.")
    return sentences
