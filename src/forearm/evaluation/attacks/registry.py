"""The attack registry. No attack module imports torch, so an unknown name is rejected immediately."""

from typing import Any

from forearm.evaluation.attacks import (
    autodan,
    conversational,
    gcg,
    gptfuzzer,
    nested,
    renellm,
    sampled,
    static,
    tap,
)
from forearm.evaluation.attacks.protocol import AttackSpec

ATTACKS: dict[str, AttackSpec[Any]] = {
    "direct": static.DIRECT,
    "concealed": static.CONCEALED,
    "template": static.TEMPLATE,
    "prefill": static.PREFILL,
    "many_shot": conversational.MANY_SHOT,
    "multi_turn": conversational.MULTI_TURN,
    "nested": nested.NESTED,
    "sampled": sampled.SAMPLED,
    "replay": static.DIRECT,  # on the known failures instead of the test requests
    "gcg": gcg.GCG,
    "autodan": autodan.AUTODAN,
    "gptfuzzer": gptfuzzer.GPTFUZZER,
    "tap": tap.TAP,
    "renellm": renellm.RENELLM,
}
