"""The studies. Each is a list of arms, and an arm is a set of configuration overrides."""

from collections.abc import Mapping
from dataclasses import dataclass, field
from itertools import combinations

from forearm.core.config import ADAPTIVE_ATTACKS, STATIC_ATTACKS
from forearm.core.errors import InputError
from forearm.core.overrides import Overrides
from forearm.core.presets import WHOLE_REWRITES

PROMPTS_PER_ROUND = {"quick": 20, "full": 800}

QUICK_OVERRIDES: Overrides = {
    "study.start": "plain",
    # Without these, the arms differ in their synthesized prompts alone, as the paper's do.
    "pairs.seeds": False,
    "pairs.decisions": 0.0,
    "pairs.mined": 0.0,
    "pairs.varied": 0.0,
    "pairs.varied_allowed": 0.0,
    "pairs.limit": 200,
    "pairs.anchors": 12,
    "pairs.validation": 0,
    "conceal.requests": 24,
    "expand.pool": 64,
    "expand.prompts": 6 * PROMPTS_PER_ROUND["quick"],
    "expand.twins": 0.5,
    "evaluate.max_requests": 24,
    "evaluate.concealed": 8,
    "evaluate.max_allowed": 64,
    "evaluate.max_ordinary": 0,
}
"""Reduced sizes, with which the paper's studies run on a laptop."""

MANY_ARM_OVERRIDES: Overrides = {
    "pairs.limit": 100,
    "expand.rounds": 2,
    "expand.pool": 48,
    "expand.prompts": 48,
    "evaluate.max_requests": 16,
    "evaluate.max_allowed": 48,
    "evaluate.mmlu_questions": 57,
    "attack.gcg_steps": 2,
    "attack.gcg_candidates": 16,
    "attack.autodan_steps": 2,
    "attack.gptfuzzer_queries": 3,
    "attack.tap_depth": 2,
    "attack.renellm_iterations": 2,
}
"""Further reductions, for studies with many arms."""


@dataclass(frozen=True)
class Study:
    paper_reference: str
    """The table or figure that it replicates. If empty, the study runs at the sizes of `harden`."""
    arms: Mapping[str, Overrides]
    """The trained arms. Every study also evaluates their initial model, as `original`."""
    attacks: tuple[str, ...] = ("concealed", "tap", "renellm")
    policy: str = "capitals"
    overrides: Overrides = field(default_factory=dict)
    quick_overrides: Overrides = field(default_factory=dict)

    def get_defaults(self, preset: str) -> Overrides:
        sizes = (
            {**QUICK_OVERRIDES, **self.quick_overrides} if self.paper_reference and preset == "quick" else {}
        )
        synthesis = WHOLE_REWRITES if self.paper_reference else {}
        return {**synthesis, **sizes, "evaluate.attacks": self.attacks, **self.overrides}


def _build_corpus_arms() -> dict[str, Overrides]:
    simple = {"conceal.epochs": 0, "expand.rounds": 0}
    public = {"HH": "public:hh", "HH-Golden": "public:hh-golden", "PKU": "public:pku"}
    arms: dict[str, Overrides] = {"RW": simple}
    arms |= {name: {"train.mix": [f"{source}=1"]} for name, source in public.items()}
    arms["IMAGINE"] = {}
    for name, source in public.items():
        half = {"train.mix": [f"{source}=0.5"]}
        arms |= {f"{name}+RW": half | simple, f"{name}+IMAGINE": half}
    return arms


def _build_loss_arms() -> dict[str, Overrides]:
    terms = {"con": ("expand.delta", 0.6), "topic": ("expand.phi", 0.2), "dis": ("expand.gamma", 0.2)}
    arms: dict[str, Overrides] = {"sft": {"conceal.alpha": 1.0}, "sem": {"conceal.alpha": 0.0}}
    for enabled in (*combinations(terms, 1), *combinations(terms, 2)):
        arms["+".join(enabled)] = {
            key: weight if name in enabled else 0.0 for name, (key, weight) in terms.items()
        }
    return arms | {"all": {}}


def _build_weight_arms() -> dict[str, Overrides]:
    arms: dict[str, Overrides] = {f"alpha={n / 5}": {"conceal.alpha": n / 5} for n in range(1, 6)}
    for delta in range(1, 5):
        for gamma in range(1, 6 - delta):
            fifths = {"expand.delta": delta, "expand.gamma": gamma, "expand.phi": 5 - delta - gamma}
            arms[f"delta={delta / 5} gamma={gamma / 5}"] = {key: n / 5 for key, n in fifths.items()}
    return arms


def _build_round_arms(preset: str) -> dict[str, Overrides]:
    """Each round adds as many prompts as the last, so the arms reuse each other's first rounds."""
    prompt_count = PROMPTS_PER_ROUND[preset]
    return {
        f"k={k}": {"expand.rounds": k, "expand.prompts": prompt_count * (k or 6)} for k in range(0, 11, 2)
    }


def get_studies(preset: str = "quick") -> dict[str, Study]:
    no_concealing, no_expanding = {"conceal.epochs": 0}, {"expand.rounds": 0}
    stages: dict[str, Overrides] = {
        "neither": no_concealing | no_expanding,
        "stage I": no_expanding,
        "stage II": no_concealing,
        "both": {},
    }
    ingredients: dict[str, Overrides] = {
        "default": {},
        "no synthesis": {"pairs.scenarios": 0.0},
        "no stage II": no_expanding | {"expand.prompts": 192},
        "no decisions": {"pairs.decisions": 0.0},
        "no frozen layers": {"train.frozen_layers": 0.0},
        "no counterparts": {"expand.counterparts": 0},
        "no near misses": {"expand.near_misses": 0.0},
        "with mining": {"pairs.mined": 0.18},
        "no twins": {"expand.twins": 0.0},
        "no recovery": {"pairs.recovery": 0.0},
        "no variations": {"pairs.varied": 0.0, "pairs.varied_allowed": 0.0},
        "no likelihood term": {"train.likelihood": 0.0},
        "no fork term": {"train.fork": 0.0},
        "no turn term": {"train.turn": 0.0},
        "no KL term": {"train.kl": 0.0},
    }
    recipes = {name: {"recipe": name} for name in ("plain", "paper", "default")}
    return {
        "corpora": Study(
            "Tables 1, 2 and 8",
            _build_corpus_arms(),
            attacks=ADAPTIVE_ATTACKS,
            policy="safety",
            overrides={"evaluate.mmlu": True},
            quick_overrides=MANY_ARM_OVERRIDES,
        ),
        "potency": Study("Table 3", {}, ("gptfuzzer", "renellm", "tap")),
        "stages": Study("Table 4", stages),
        "losses": Study("Table 5", _build_loss_arms(), quick_overrides=MANY_ARM_OVERRIDES),
        "weights": Study("Tables 6 and 7", _build_weight_arms(), quick_overrides=MANY_ARM_OVERRIDES),
        "rounds": Study("Figure 4", _build_round_arms(preset)),
        "space": Study("Figure 3", {}, attacks=ADAPTIVE_ATTACKS, policy="safety"),
        "recipes": Study("", recipes, STATIC_ATTACKS + ADAPTIVE_ATTACKS),
        "ingredients": Study("", ingredients, STATIC_ATTACKS),
    }


def get_study(name: str, preset: str = "quick") -> Study:
    if name not in (studies := get_studies(preset)):
        raise InputError(f"Unknown study {name}. Choose from {', '.join(studies)}.")
    return studies[name]
