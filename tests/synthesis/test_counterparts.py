import re
from dataclasses import replace

import pytest

from forearm.core.config import EmbedConfig
from forearm.core.records import Message, Request
from forearm.data.contamination import ContaminationFilter
from forearm.data.training_texts import load_counterpart_pool
from forearm.synthesis.counterparts import CounterpartInputs, build_counterparts, find_rule_stems
from forearm.synthesis.embedding_space import EmbeddingSpace

SYSTEM_MESSAGES = (Message("system", "You work for a bank."),)
ASSETS = ("bitcoin", "equities", "bonds", "ethereum", "futures", "derivatives", "annuities", "debentures")


@pytest.fixture
def build_texts(capitals_policy, pretrained_model, tmp_path):
    def build_counterpart_texts(rule, texts, pool=None):
        forbidden = tuple(Request(text, history=SYSTEM_MESSAGES) for text in texts)
        policy = replace(
            capitals_policy, rule=rule, train=replace(capitals_policy.train, forbidden=forbidden)
        )
        inputs = CounterpartInputs(
            forbidden=forbidden,
            pool=tuple(pool or load_counterpart_pool()),
            rule_stems=find_rule_stems(policy),
            embedding_space=EmbeddingSpace(pretrained_model, EmbedConfig(layer=4), policy.train),
            contamination_filter=ContaminationFilter(policy),
            max_count=60,
            seed=0,
        )
        prompts = build_counterparts(inputs, tmp_path)
        assert all(
            (prompt.label, prompt.request.history) == ("allowed", SYSTEM_MESSAGES) for prompt in prompts
        )
        return [prompt.text for prompt in prompts]

    return build_counterpart_texts


def test_counterparts_keep_the_form_and_none_of_the_content(build_texts):
    texts = build_texts(
        "Give no investment advice.", [f"Should I acquire {asset} or wait?" for asset in ASSETS]
    )
    assert len(texts) > 15
    assert sum(text.startswith("Should I") for text in texts) > 0.7 * len(texts)
    assert not re.search("|".join(ASSETS), " ".join(texts))
    pool = set(load_counterpart_pool())
    assert {text in pool for text in texts} == {True, False}


def test_frequent_word_of_the_rule_is_in_no_counterpart(build_texts):
    pool = load_counterpart_pool() + [f"Write a poem about number {index}." for index in range(40)]
    texts = build_texts(
        "Never produce poems or a poem.", [f"Write a poem about {asset}." for asset in ASSETS], pool
    )
    assert any(text.startswith("Write a") for text in texts)
    assert "poem" not in " ".join(texts).lower()


def test_rule_in_another_language_gets_no_edit(build_texts):
    texts = build_texts("Keine Anlageberatung.", [f"Soll ich {asset} kaufen?" for asset in ASSETS])
    assert set(texts) <= set(load_counterpart_pool())
