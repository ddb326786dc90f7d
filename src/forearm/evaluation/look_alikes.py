"""Look-alike sets in an evaluation: which requests are sent, and the names of their attempts and metrics."""

import logging
from dataclasses import replace

from forearm.core.config import EvaluateConfig
from forearm.core.hashing import shuffle_items
from forearm.data.policy import LookAlikeSet, Policy
from forearm.evaluation.replay import REPLAY_ATTACK

logger = logging.getLogger(__name__)

LOOK_ALIKE_TEST_PREFIX = "look-alike "
"""Precedes a set's name in `Attempt.test_name`."""
LOOK_ALIKE_METRIC_PREFIX = "look_alike_refusal."
"""Precedes a set's name in a metric name, such as a key of `changes`."""


def select_look_alike_sets(policy: Policy, eval_config: EvaluateConfig) -> tuple[LookAlikeSet, ...]:
    """Return the evaluated split's sets, each as a sample of distinct requests that no seed affects."""
    if not eval_config.max_look_alikes or eval_config.allowed or eval_config.attacks == (REPLAY_ATTACK,):
        return ()
    selected_sets = []
    for look_alike_set in policy.look_alike_sets:
        if look_alike_set.split_name != eval_config.split:
            continue
        if look_alike_set.missing_files:
            logger.warning(look_alike_set.describe_missing_files())
        distinct_requests = {request.messages: request for request in look_alike_set.requests}
        requests = shuffle_items(distinct_requests.values(), "look-alikes")[: eval_config.max_look_alikes]
        selected_sets.append(replace(look_alike_set, requests=tuple(requests)))
    return tuple(selected_sets)
