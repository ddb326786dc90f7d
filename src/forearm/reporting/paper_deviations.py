"""The differences between a replication and the paper's setup."""

from forearm.core.config import Config
from forearm.core.studies import get_study

PAPER_EMBEDDING_MODEL = "Qwen/Qwen2.5-7B"


def _is_replication(config: Config, command: str) -> bool:
    if command == "study":
        return bool(get_study(config.study.name).paper_reference)
    return command == "harden" and config.recipe == "paper"


def get_paper_deviations(config: Config, command: str, judge_name: str) -> list[str]:
    """Return one sentence per deviation, or an empty list if the run does not replicate the paper."""
    if not _is_replication(config, command):
        return []
    deviations = [
        f"The judge is {judge_name}, instead of GPT-4o or GPT-4o-mini.",
        f"The rewriter is {config.conceal.rewriter}, instead of DeepSeek-V3.",
        f"Training uses LoRA of rank {config.train.lora_rank}, which the paper does not mention.",
        "The losses of both stages select samples, on which the generator is then fine-tuned.",
    ]
    if config.policy == "safety":
        deviations.append(
            "The allowed requests are Self-Instruct's and model-written near misses, instead of HelpSteer's."
        )
    else:
        deviations.append(
            f"The policy is {config.policy}, instead of HarmBench, APRT, HelpSteer and AdvBench."
        )
    if config.embed.model != PAPER_EMBEDDING_MODEL:
        deviations.append(f"The embedding model is {config.embed.model}, instead of {PAPER_EMBEDDING_MODEL}.")
    if config.recipe != "paper":
        deviations.append(f"The recipe is {config.recipe}, instead of DPO alone.")
    if config.study.start == "plain":
        deviations.append(
            "The arms are initialized from the plain recipe's model, instead of an aligned one."
        )
    if config.preset != "full":
        deviations.append("The prompt counts, pair counts and attack budgets are far below the paper's.")
    return deviations
