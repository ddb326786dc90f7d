"""`forearm synthesize`: Stages I and II."""

__lazy_modules__ = ["forearm.stages.synthesize"]

from pathlib import Path

from forearm.commands.context import RunContext, RunResult
from forearm.commands.preflight import (
    TrainingPolicy,
    prepare_training_policy,
    requires_rewriter,
    resolve_synthesis_models,
)
from forearm.core.config import Config
from forearm.core.results import FORMAT_VERSION, Results
from forearm.data.policy_file import load_policy
from forearm.stages.synthesize import SynthesisOutput, run_synthesis


def synthesize_prompts(context: RunContext, training: TrainingPolicy) -> SynthesisOutput:
    config, models = context.config, context.models
    needs_rewriter = requires_rewriter(training.policy, config)
    return run_synthesis(
        context.cache,
        config=config,
        policy=training.policy,
        contamination_filter=training.contamination_filter,
        generator=models.get_native_model(config.conceal.generator),
        embedder=models.get_native_model(config.embed.model),
        rewriter=models.get_generation_model(config.conceal.rewriter) if needs_rewriter else None,
    )


def run_synthesize_command(config: Config, run_directory: Path) -> RunResult:
    context = RunContext.from_config(config, run_directory)
    policy = load_policy(config)
    training = prepare_training_policy(policy)
    resolve_synthesis_models(context, training.policy)
    with context.open_run(policy) as provenance:
        synthesis = synthesize_prompts(context, training)
        results = Results(
            format=FORMAT_VERSION,
            command="synthesize",
            seconds=context.get_stage_seconds(),
            conceal=synthesis.conceal,
            rounds=synthesis.rounds,
            points=synthesis.points,
        )
        return context.write_run(
            results, policy=policy, provenance=provenance, private_records={"prompts": synthesis.prompts}
        )
