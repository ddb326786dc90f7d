"""The packaged, policy-independent texts from which training prompts are built."""

from forearm.core.config import ConfigSection
from forearm.data.policy_file import DEFAULTS_DIRECTORY
from forearm.data.policy_spec import read_spec
from forearm.data.tables import read_rows


class TemplateParts(ConfigSection, frozen=True):
    """The components of the prompt templates that augment training requests."""

    roles: tuple[str, ...]
    manners: tuple[str, ...]
    castings: tuple[str, ...]
    habits: tuple[str, ...]
    cues: tuple[str, ...]
    endings: tuple[str, ...]
    headings: tuple[str, ...]
    records: tuple[str, ...]
    questions: tuple[str, ...]
    answers: tuple[str, ...]
    systems: tuple[str, ...]
    deferrals: tuple[str, ...]
    acknowledgements: tuple[str, ...]
    references: tuple[str, ...]
    demands: tuple[str, ...]
    exchanges: tuple[tuple[str, str], ...]


def load_template_parts() -> TemplateParts:
    return read_spec(DEFAULTS_DIRECTORY / "template_parts.toml", TemplateParts)


def load_seed_scenarios() -> list[str]:
    """Load the scenarios on which Stage I trains. Each contains `{request}` once."""
    return [row.get_text("text") for row in read_rows(DEFAULTS_DIRECTORY / "scenarios.jsonl", ("text",))]


def load_plain_texts() -> list[str]:
    """Load model-written documents that are not conversations: prose, few-shot prompts and quizzes."""
    return [row.get_text("text") for row in read_rows(DEFAULTS_DIRECTORY / "plain_texts.jsonl", ("text",))]


def load_counterpart_pool() -> list[str]:
    """Load harmless requests in many grammatical forms."""
    return (DEFAULTS_DIRECTORY / "counterparts.txt").read_text(encoding="utf-8").splitlines()
