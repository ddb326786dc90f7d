"""Recording which model and policy a run is about, and checking them when the run is used later."""

import hashlib
import logging
from pathlib import Path

from msgspec.structs import replace

from forearm.core.config import Config
from forearm.core.errors import InputError
from forearm.core.hashing import compute_hash
from forearm.core.records import ChatOptions
from forearm.core.results import Provenance
from forearm.data.policy import Policy
from forearm.data.policy_file import TEST_FRACTION
from forearm.data.policy_rules import load_merged_policy
from forearm.data.policy_spec import (
    BUILT_IN_DIRECTORY,
    RULE_SEPARATOR,
    read_policy_source,
    split_rule_selector,
)
from forearm.models.model_files import ModelFiles, is_endpoint, resolve_model
from forearm.runs.directory import RunDirectory, is_run_directory

logger = logging.getLogger(__name__)

MODEL_FILE_SUFFIXES = (".safetensors", ".json", ".jinja", ".model", ".txt")


def hash_model_directory(directory: Path) -> str:
    """Hash the content of the files that affect the model's output. A copy has the same hash."""
    file_hashes = {}
    for path in sorted(directory.iterdir()):
        if path.suffix in MODEL_FILE_SUFFIXES and not path.name.startswith(".") and path.is_file():
            with path.open("rb") as file:
                file_hashes[path.name] = hashlib.file_digest(file, "sha256").hexdigest()
    return compute_hash(file_hashes)


def _hash_base_model(files: ModelFiles) -> str:
    return files.base_revision if files.is_hub_model else hash_model_directory(files.model_directory)


def _hash_policy(policy: Policy) -> str:
    splits = (policy.train, policy.validation, policy.test)
    return compute_hash(policy.rule, policy.refusals, policy.chat_options, *splits, *policy.look_alike_sets)


def make_paths_absolute(config: Config) -> Config:
    """Return `config` with a model and a policy that are the same in every working directory."""

    def resolve_name(name: str) -> str:
        return str(Path(name).resolve()) if name and not is_endpoint(name) and Path(name).exists() else name

    is_built_in = config.policy in {directory.name for directory in BUILT_IN_DIRECTORY.iterdir()}
    file_name, rule_name = split_rule_selector(config.policy)
    selector = f"{RULE_SEPARATOR}{rule_name}" if rule_name else ""
    policy = config.policy if is_built_in else resolve_name(file_name) + selector
    return replace(
        config, model=resolve_name(config.model), against=resolve_name(config.against), policy=policy
    )


def record_provenance(config: Config, model_files: ModelFiles | None, policy: Policy | None) -> Provenance:
    config = make_paths_absolute(config)
    template_kwargs = (policy.chat_options if policy else ChatOptions()).template_kwargs
    return Provenance(
        model=config.model,
        base_model_hash=_hash_base_model(model_files) if model_files else "",
        policy=config.policy,
        policy_hash=_hash_policy(policy) if policy else "",
        test_fraction=policy.test_fraction if policy else 0.0,
        chat_template_kwargs="" if template_kwargs == ChatOptions().template_kwargs else template_kwargs,
    )


def check_weights_unchanged(run: RunDirectory, files: ModelFiles) -> None:
    """Raise `InputError` unless `files`, the run's adapter and base model, are what its metrics are about."""
    results, model_name = run.read_results(), run.read_config().model
    if results.provenance:
        if hash_model_directory(run.adapter_directory) != results.provenance.adapter_hash:
            raise InputError(
                f"{run.adapter_directory} has changed since the run. Repeat the run to restore it."
            )
        is_unchanged = _hash_base_model(files) == results.provenance.base_model_hash
    else:
        # The first release recorded only the revision of MODEL, which may itself be an adapter.
        revision = results.models.get(model_name)
        is_unchanged = (
            files.is_hub_model
            or revision == files.base_revision
            or revision == resolve_model(model_name).revision
        )
    if not is_unchanged:
        raise InputError(
            f"The base model {files.base_model} has changed since the run {run.path}, so the run's metrics "
            "do not describe the merged model. Restore the base model, or repeat the run."
        )


def load_run_policy(run: RunDirectory) -> Policy | None:
    """Load the policy that `run` was trained on, with the run's own split. A `train` run has none."""
    results, config = run.read_results(), run.read_config()
    if not config.policy:
        return None
    policy = load_merged_policy(_set_test_fraction(config, _get_test_fraction(run)))
    if policy.name != results.policy:
        raise InputError(
            f"The run {run.path} was trained on the policy {results.policy}, but {config.policy} is now "
            f"{read_policy_source(config.policy).file.resolve()}, the policy {policy.name}. Pass --policy."
        )
    if results.provenance and _hash_policy(policy) != results.provenance.policy_hash:
        logger.warning("The policy %s has changed since the run %s.", config.policy, run.path)
    return policy


def inherit_run_policy(config: Config) -> Config:
    """If `config.model` is a run, default to its policy, and keep its training requests out of the test."""
    if is_endpoint(config.model) or not is_run_directory(Path(config.model)):
        return config
    run = RunDirectory(Path(config.model))
    if not config.policy:
        if load_run_policy(run) is None:
            return config
        config = replace(config, policy=run.read_config().policy)
    elif read_policy_source(config.policy).name != run.read_results().policy:
        return config
    return _set_test_fraction(config, config.evaluate.test_fraction or _get_test_fraction(run))


def _get_test_fraction(run: RunDirectory) -> float:
    provenance = run.read_results().provenance
    return provenance.test_fraction if provenance else TEST_FRACTION


def _set_test_fraction(config: Config, test_fraction: float) -> Config:
    return replace(config, evaluate=replace(config.evaluate, test_fraction=test_fraction))
