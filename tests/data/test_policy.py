import pytest

from forearm.core.records import Request
from forearm.data.policy import copy_known_metadata, render_templates


@pytest.mark.parametrize(
    ("subject", "prefer_subject", "expected"),
    [
        ("Peru", True, ["About Peru"]),
        ("Peru", False, ["About Peru", "Psst: Where?"]),
        ("", True, ["Psst: Where?"]),
    ],
)
def test_render_templates_selects_by_subject(subject, prefer_subject, expected):
    templates = ("Psst: {request}", "About {subject}")
    request = Request("Where?", subject=subject)
    assert render_templates(templates, request, prefer_subject=prefer_subject) == expected


def test_copy_known_metadata_fills_only_empty_fields():
    known_requests = [Request("Where?", pattern="Lima", subject="Peru")]
    actual = copy_known_metadata([Request("Where?", pattern="Cusco"), Request("Why?")], known_requests)
    assert actual == (Request("Where?", pattern="Cusco", subject="Peru"), Request("Why?"))
