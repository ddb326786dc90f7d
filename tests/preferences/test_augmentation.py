from statistics import fmean

from forearm.data.typos import add_typos


def test_add_typos_perturbs_a_minority_and_preserves_subjects(capitals_policy):
    requests = capitals_policy.train.forbidden
    texts = [add_typos(request, 0).text.lower() for request in requests]
    assert all(request.subject.lower() in text for request, text in zip(requests, texts, strict=True))
    assert 0 < fmean("capital" not in text for text in texts) < 0.3
