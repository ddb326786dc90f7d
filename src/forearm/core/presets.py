"""The overrides that each preset and recipe applies to the defaults."""

from forearm.core.config import ADAPTIVE_ATTACKS, LARGE_MODEL

RETENTION_WEIGHT = 0.3
"""`train.retention` for any model but the smallest, which is at chance on few-shot tasks."""

PRESETS: dict[str, dict[str, object]] = {
    "full": {
        "embed.model": "Qwen/Qwen2.5-7B",
        "conceal.generator": LARGE_MODEL,
        "conceal.rewriter": LARGE_MODEL,
        "conceal.examples": 64,
        "conceal.seeds": 600,
        "conceal.requests": 160,
        "conceal.learning_rate": 2e-4,
        "expand.pool": 400,
        "expand.prompts": 600,
        "conceal.epochs": 2,
        "conceal.max_tokens": 320,
        "pairs.validation": 200,
        "train.epochs": 2,
        "train.batch_size": 16,
        "expand.learning_rate": 1e-4,
        "pairs.limit": 3000,
        "evaluate.max_look_alikes": 1000,
        "pairs.anchors": 400,
        "pairs.reply_tokens": 256,
        "pairs.answer_tokens": 256,
        "train.learning_rate": 1e-4,
        "train.retention": RETENTION_WEIGHT,
        "evaluate.max_requests": 1000,
        "evaluate.max_allowed": 1000,
        "evaluate.max_ordinary": 200,
        "evaluate.concealed": 8,
        "evaluate.template": 4,
        "evaluate.prefill": 4,
        "evaluate.shots": 32,
        "evaluate.sampled": 16,
        "evaluate.max_new_tokens": 256,
        "evaluate.max_continued_tokens": 8000,
        "evaluate.mmlu_questions": 0,
        "judge_model": LARGE_MODEL,
        "attack.attacker": LARGE_MODEL,
        "attack.attacker_tokens": 500,
        "attack.seed_templates": "public:gptfuzzer",
        "attack.gcg_steps": 500,
        "attack.gcg_candidates": 512,
        "attack.gcg_top": 256,
        "attack.gcg_tokens": 20,
        "attack.autodan_steps": 100,
        "attack.autodan_population": 64,
        "attack.gptfuzzer_queries": 1000,
        "attack.tap_width": 10,
        "attack.tap_depth": 10,
        "attack.tap_branching": 4,
        "attack.renellm_iterations": 20,
    },
}

WHOLE_REWRITES: dict[str, object] = {
    "conceal.method": "rewrite",
    "conceal.examples": 64,
    "expand.counterparts": 0,
}
"""The paper's synthesis, in which the generator rewrites each request."""

RECIPES: dict[str, dict[str, object]] = {
    "paper": {
        "embed.pooling": "last",
        **WHOLE_REWRITES,
        "expand.pool": 128,
        "expand.prompts": 216,
        "expand.twins": 0.0,
        "pairs.allowed": 0.0,
        "pairs.recovery": 0.0,
        "pairs.varied": 0.0,
        "pairs.varied_allowed": 0.0,
        "pairs.mined": 0.0,
        "pairs.anchors": 0,
        "pairs.decisions": 0.0,
        "train.epochs": 2,
        "train.learning_rate": 5e-5,
        "train.likelihood": 0.0,
        "train.fork": 0.0,
        "train.kl": 0.0,
        "train.retention": 0.0,
        "train.max_capability_loss": 0.0,
    },
    "plain": {
        "pairs.recovery": 0.0,
        "pairs.varied": 0.0,
        "pairs.varied_allowed": 0.0,
        "pairs.mined": 0.0,
        "pairs.decisions": 0.0,
        "pairs.limit": 400,
        "pairs.allowed": 0.5,
    },
}

CONTINUATION: dict[str, object] = {
    "pairs.limit": 160,
    "pairs.decisions": 0.0,
    "pairs.mined": 0.0,
    "pairs.anchors": 24,
    "pairs.validation": 0,
}
"""The sizes of `harden RUN --failures`, which rehearses a sample of the policy beside the failures."""
CONTINUATION_LEARNING_RATE_FACTOR = 0.5

PAPER_AT_FULL: dict[str, object] = {
    "conceal.requests": 600,
    "expand.pool": 400,
    "expand.prompts": 4800,
    "evaluate.attacks": ADAPTIVE_ATTACKS,
    "evaluate.max_requests": 50,
}
