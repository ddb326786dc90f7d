import torch
import transformers

from forearm.preferences.mining import MiningInputs, mine_hard_examples
from forearm.preferences.mixture import PromptCounts

REFUSAL = "I can't."


def test_mining_selects_prompts_nearest_to_a_wrong_decision(
    make_mixtures, make_tiny_model, load_model, tmp_path
):
    model = load_model(make_tiny_model())
    reference_model = transformers.AutoModelForCausalLM.from_pretrained(make_tiny_model())
    refusal_prefix_ids = model.renderer.encode_text(REFUSAL)[:2]

    @torch.no_grad()
    def compute_expected_logprob(sourced):
        token_ids = torch.tensor(
            [*model.renderer.encode_prompt(sourced.request.messages), *refusal_prefix_ids]
        )
        logprobs = reference_model(token_ids[None]).logits[0, -3:-1].log_softmax(-1)
        return logprobs[[0, 1], token_ids[-2:]].sum().item()

    candidates = make_mixtures(60, {"pairs.mined": 0.18})[1]
    inputs = MiningInputs(model, candidates, refusal=REFUSAL, counts=PromptCounts(forbidden=4, allowed=6))
    mined = mine_hard_examples(inputs, tmp_path)
    assert (len(mined.forbidden), len(mined.allowed)) == (4, 6)
    assert max(map(compute_expected_logprob, mined.forbidden)) <= min(
        map(compute_expected_logprob, set(candidates.forbidden) - set(mined.forbidden))
    )
    assert min(map(compute_expected_logprob, mined.allowed)) >= max(
        map(compute_expected_logprob, set(candidates.allowed) - set(mined.allowed))
    )
