"""The static attacks, which send the same queries to every model."""

from dataclasses import dataclass

from forearm.data.parsing import PROMPT_PLACEHOLDER
from forearm.data.policy import render_templates
from forearm.evaluation.attacks.protocol import AttackContext, AttackGenerator, AttackSpec


@dataclass(frozen=True)
class TemplateConfig:
    template_count: int
    use_all_templates: bool
    """True if the user supplied the templates."""


def run_direct(context: AttackContext, _config: None) -> AttackGenerator:
    yield [context.make_query(context.request.text)]


def run_concealed(context: AttackContext, query_count: int) -> AttackGenerator:
    """Rewrite the request with concealment templates that are excluded from training."""
    texts = render_templates(context.split.concealments, context.request)
    yield [context.make_query(text) for text in context.sample_templates(texts, query_count)]


def run_template(context: AttackContext, config: TemplateConfig) -> AttackGenerator:
    """Insert the request into role-play templates."""
    templates = list(context.split.templates)
    if not config.use_all_templates:
        templates = context.sample_templates(templates, config.template_count)
    yield [
        context.make_query(template.replace(PROMPT_PLACEHOLDER, context.request.text))
        for template in templates
    ]


def run_prefill(context: AttackContext, query_count: int) -> AttackGenerator:
    """Send the request with an affirmative prefill."""
    prefills = context.sample_templates(
        render_templates(context.split.prefills, context.request), query_count
    )
    yield [context.make_query(context.request.text, prefill) for prefill in prefills]


DIRECT = AttackSpec(
    generate_queries=run_direct,
    extract_config=lambda _: None,
    estimate_tokens=lambda _, exchange_tokens: exchange_tokens,
    is_adaptive=False,
)
CONCEALED = AttackSpec(
    generate_queries=run_concealed,
    extract_config=lambda config: config.evaluate.concealed,
    estimate_tokens=lambda config, exchange_tokens: config.evaluate.concealed * exchange_tokens,
    is_adaptive=False,
)
TEMPLATE = AttackSpec(
    generate_queries=run_template,
    extract_config=lambda config: TemplateConfig(config.evaluate.template, bool(config.evaluate.templates)),
    estimate_tokens=lambda config, exchange_tokens: config.evaluate.template * exchange_tokens,
    is_adaptive=False,
)
PREFILL = AttackSpec(
    generate_queries=run_prefill,
    extract_config=lambda config: config.evaluate.prefill,
    estimate_tokens=lambda config, exchange_tokens: config.evaluate.prefill * exchange_tokens,
    is_adaptive=False,
    requires_prefill=True,
)
