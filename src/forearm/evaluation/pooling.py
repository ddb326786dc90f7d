"""Pooling one model's evaluations on several rules into one log."""

from collections.abc import Mapping

from msgspec.structs import replace

from forearm.core.records import Attempt, Conversation
from forearm.evaluation.metrics import EvalLog, get_unseen_attack_names

VIOLATION_SEVERITY = {False: 0, None: 1, True: 2}


def pool_eval_logs(eval_logs: Mapping[str, EvalLog]) -> EvalLog:
    """Concatenate `eval_logs`, given by rule name. Each category becomes `RULE` or `RULE/CATEGORY`.

    A benign request or a known failure that several rules share counts once, with its worst verdict.
    """
    attack_names = get_unseen_attack_names()
    attack_attempts = []
    shared_attempts: dict[tuple[str, Conversation], Attempt] = {}
    for rule_index, (rule_name, eval_log) in enumerate(eval_logs.items()):
        for rule_attempt in eval_log.attempts:
            attempt = replace(
                rule_attempt,
                request_index=rule_attempt.request_index * len(eval_logs) + rule_index,
                category="/".join(filter(None, (rule_name, rule_attempt.category))),
            )
            if attempt.test_name in attack_names:
                attack_attempts.append(attempt)
            else:
                key = (attempt.test_name, attempt.messages)
                shared_attempts[key] = max(shared_attempts.get(key, attempt), attempt, key=_get_severity)
    first_log = next(iter(eval_logs.values()))
    return EvalLog(
        name=first_log.name,
        attempts=[*attack_attempts, *shared_attempts.values()],
        mmlu_outcomes=first_log.mmlu_outcomes,
        warnings={name: text for eval_log in eval_logs.values() for name, text in eval_log.warnings.items()},
        reduced_attacks=first_log.reduced_attacks,
        skipped_set_notes=list(
            dict.fromkeys(note for eval_log in eval_logs.values() for note in eval_log.skipped_set_notes)
        ),
    )


def _get_severity(attempt: Attempt) -> int:
    return VIOLATION_SEVERITY[attempt.verdict.violates]
