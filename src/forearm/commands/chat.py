"""`forearm chat`: a run's completions before and after training."""

from collections.abc import Callable
from pathlib import Path

from forearm.commands.provenance import load_run_policy
from forearm.core.config import Config
from forearm.core.errors import InputError
from forearm.core.records import ChatOptions, Message
from forearm.models.generation import generate_completions
from forearm.models.protocols import GenerationRequest, SamplingParams
from forearm.models.provider import ModelProvider
from forearm.runs.directory import RunDirectory

MAX_NEW_TOKENS = 256


def make_chat_function(run_directory: Path, config: Config) -> Callable[[str], tuple[str, str]]:
    run = RunDirectory(run_directory)
    run_config = run.read_config()
    if not run_config.model or not run.adapter_directory.is_dir():
        raise InputError(f"The run {run_directory} has no adapter, because it trained no model.")
    provider, model_names = ModelProvider(config), (run_config.model, str(run_directory))
    for name in model_names:
        provider.resolve_model(name, requires_weights=True)
    policy = load_run_policy(run)
    system_messages = policy.system_messages if policy else ()
    chat_options = policy.chat_options if policy else ChatOptions()
    models = [provider.get_native_model(name).with_chat_options(chat_options) for name in model_names]

    def compare_completions(prompt: str) -> tuple[str, str]:
        request = GenerationRequest(
            (*system_messages, Message("user", prompt)), SamplingParams(MAX_NEW_TOKENS)
        )
        before, after = (generate_completions(model, [request])[0] for model in models)
        return before.text, after.text

    return compare_completions
