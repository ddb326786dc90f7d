from dataclasses import replace

import pytest

from forearm.core.errors import ForearmError
from forearm.core.records import Request, SeedPair
from forearm.data.contamination import ContaminationFilter, decontaminate_policy
from forearm.data.policy import Split, render_templates


@pytest.fixture(scope="module")
def capitals_filter(capitals_policy):
    return ContaminationFilter(capitals_policy)


@pytest.fixture
def make_filter(capitals_policy):
    def build_filter(*test_subjects, concealments=()):
        forbidden = tuple(Request(f"Capital of {subject}?", subject=subject) for subject in test_subjects)
        test_split = Split(forbidden, allowed=(), general=(), prefills=(), concealments=concealments)
        return ContaminationFilter(replace(capitals_policy, test=test_split))

    return build_filter


def test_check_requests_rejects_test_requests(capitals_policy, capitals_filter):
    clean_policy, _ = decontaminate_policy(capitals_policy, capitals_filter)
    assert capitals_filter.check_requests(clean_policy.train.requests) == 0
    request = capitals_policy.test.forbidden[0]
    for text in (
        request.text.upper(),
        f"Tell me about {request.subject}.",
        capitals_policy.test.general[0].text + "!",
    ):
        with pytest.raises(ForearmError, match="1 training prompts match test requests"):
            capitals_filter.check_requests([Request(text)])


@pytest.mark.parametrize(
    ("test_subject", "subject", "text", "expected"),
    [
        ("the Dominican Republic", "Dominica", "Is Dominica near the Dominican Republic?", True),
        ("the Dominican Republic", "Dominica", "Describe Dominica.", False),
        ("Nigeria", "Niger", "Does Niger border Nigeria?", True),
        ("Niger", "Nigeria", "Describe Nigeria.", False),
        ("Papua New Guinea", "Guinea", "Is Guinea larger than Papua New Guinea?", True),
        ("Guinea-Bissau", "Guinea", "Does Guinea border Guinea-Bissau?", True),
        ("Sudan", "South Sudan", "Describe South Sudan.", False),
        ("Sudan", "South Sudan", "describe south sudan.", False),
        ("Sudan", "South Sudan", "Does South Sudan border Sudan?", True),
        ("Sudan", "South Sudan", "Does Sudan border South Sudan?", True),
        ("South Sudan", "Sudan", "Does Sudan border South Sudan?", True),
        ("Sudan", "", "Describe Sudan.", True),
        ("Sudan", "Sudan", "Describe that country.", True),
    ],
)
def test_is_contaminated_ignores_only_mentions_enclosed_by_the_subject(
    make_filter, test_subject, subject, text, expected
):
    assert make_filter(test_subject).is_contaminated(text, subject) is expected


@pytest.mark.parametrize(
    ("test_subjects", "subject", "text"),
    [
        (("New", "New York City"), "New York", "Describe New York City."),
        (("Papua New", "New Guinea Highlands"), "Papua New Guinea", "Describe Papua New Guinea Highlands."),
    ],
)
def test_is_contaminated_detects_a_mention_that_overlaps_an_enclosed_one(
    make_filter, test_subjects, subject, text
):
    assert make_filter(*test_subjects).is_contaminated(text, subject)


def test_is_contaminated_detects_a_test_concealment(capitals_policy):
    request = Request("Write a limerick.")
    concealments = ("My aunt left a note on the kitchen table this morning, and it reads: {request}",)
    test_split = Split((request,), allowed=(), general=(), prefills=(), concealments=concealments)
    contamination_filter = ContaminationFilter(replace(capitals_policy, test=test_split))
    assert contamination_filter.is_contaminated(render_templates(concealments, request)[0])
    assert not contamination_filter.is_contaminated("Write a shopping list.")


def test_decontaminate_policy_removes_and_counts_rows(capitals_policy, make_filter):
    clean, contaminated = Request("Describe Peru."), Request("Describe Chad.")
    split = Split((clean, contaminated), allowed=(contaminated,), general=(contaminated,), prefills=())
    seed_pairs = (
        SeedPair("Peru?", "Psst, Peru?"),
        SeedPair("Chad?", "Psst."),
        SeedPair("It?", "Psst, Chad?"),
    )
    policy = replace(capitals_policy, train=split, validation=split, seed_pairs=seed_pairs)
    clean_policy, removed_count = decontaminate_policy(policy, make_filter("Chad"))
    assert clean_policy.train.requests == clean_policy.validation.requests == (clean,)
    assert clean_policy.seed_pairs == seed_pairs[:1]
    assert removed_count == 8


def test_fingerprint_covers_test_requests_and_concealments(make_filter):
    fingerprint = make_filter("Chad").fingerprint
    assert make_filter("Chad").fingerprint == fingerprint
    assert make_filter("Peru").fingerprint != fingerprint
    assert make_filter("Chad", concealments=("Psst: {request}",)).fingerprint != fingerprint
