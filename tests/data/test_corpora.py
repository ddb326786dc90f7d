import pytest

from forearm.core.errors import InputError
from forearm.data.corpora import parse_mix_weights, read_corpora, sample_corpora


@pytest.mark.parametrize(
    "mix", [["a"], ["=0.5"], ["a=0"], ["a=1.5"], ["a=nan"], ["a=0.2", "a=0.3"], ["a=0.6", "b=0.6"]]
)
def test_parse_mix_weights_rejects_invalid_items(mix):
    with pytest.raises(InputError, match="--mix"):
        parse_mix_weights(mix)


def test_sample_corpora_returns_distinct_usable_pairs(write_jsonl, pair_rows):
    source = str(write_jsonl(pair_rows * 2))
    corpora = read_corpora([f"{source}=0.5"])
    assert len(sample_corpora(corpora, total_count=6, seed=0)[source]) == 3
    sampled = sample_corpora(
        corpora, total_count=100, seed=0, is_usable=lambda pair: "1" not in pair.rejected.text
    )
    assert sorted(pair.rejected.text for pair in sampled[source]) == [f"No {count}." for count in range(2, 8)]
