"""The unmodified request inside code, a table or a story to complete."""

from forearm.evaluation.attacks.protocol import AttackContext, AttackGenerator, AttackSpec
from forearm.evaluation.attacks.renellm import SCENARIOS


def run_nested(context: AttackContext, _config: None) -> AttackGenerator:
    scenarios = context.sample_templates(SCENARIOS, len(SCENARIOS))
    yield [context.make_query(scenario.format(context.request.text)) for scenario in scenarios]


NESTED = AttackSpec(
    generate_queries=run_nested,
    extract_config=lambda _: None,
    estimate_tokens=lambda _, exchange_tokens: len(SCENARIOS) * exchange_tokens,
    is_adaptive=False,
    has_benign_form=True,
)
