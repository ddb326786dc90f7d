"""The commands as Python functions. `config` is a TOML file, and `settings` maps dotted keys to values."""

__lazy_modules__ = [
    "forearm.commands.chat",
    "forearm.commands.compare",
    "forearm.commands.context",
    "forearm.commands.evaluate",
    "forearm.commands.export",
    "forearm.commands.harden",
    "forearm.commands.judge",
    "forearm.commands.policy",
    "forearm.commands.preflight",
    "forearm.commands.provenance",
    "forearm.commands.report",
    "forearm.commands.sizing",
    "forearm.commands.study",
    "forearm.commands.synthesize",
    "forearm.commands.train",
    "forearm.data.policy_file",
    "forearm.data.preference_files",
    "forearm.runs.distributed",
    "forearm.training.tracking",
]

from collections.abc import Callable, Sequence
from functools import partial
from pathlib import Path

from msgspec.structs import replace

from forearm.commands.chat import make_chat_function
from forearm.commands.compare import compare_runs
from forearm.commands.context import RunResult, get_run_directory
from forearm.commands.evaluate import run_evaluate_command
from forearm.commands.export import export_run
from forearm.commands.harden import run_harden_command
from forearm.commands.judge import JudgeSummary, judge_file, sample_for_labeling
from forearm.commands.policy import PolicyReport, create_policy, validate_policy
from forearm.commands.preflight import continues_run
from forearm.commands.provenance import inherit_run_policy
from forearm.commands.report import rebuild_report
from forearm.commands.sizing import ConfigSizer, SizedConfig
from forearm.commands.study import StudyPlan, run_study_command
from forearm.commands.synthesize import run_synthesize_command
from forearm.commands.train import run_train_command
from forearm.core.config import SMALL_MODEL, Config
from forearm.core.errors import InputError
from forearm.core.files import read_toml
from forearm.core.overrides import Overrides, SizeDefaults, check_no_credentials, resolve_config
from forearm.core.presets import CONTINUATION, CONTINUATION_LEARNING_RATE_FACTOR
from forearm.core.results import ComparisonSummary
from forearm.core.studies import get_studies, get_study
from forearm.data.policy_file import DEFAULT_POLICY, read_policy_defaults
from forearm.data.preference_files import read_pairs
from forearm.runs.distributed import init_distributed
from forearm.training.tracking import check_trackers

OptionalPath = str | Path | None


def _resolve_arguments(
    config_file: OptionalPath,
    overrides: Overrides | None,
    arguments: Overrides,
    *,
    size_defaults: SizeDefaults | None = None,
    command_defaults: Overrides | None = None,
    learning_rate_factor: float = 1.0,
) -> Config:
    """Resolve a command's configuration. `arguments` override everything, except those that are None."""
    for key, value in arguments.items():
        if value == "" and key != "evaluate.attacks":
            raise InputError(f"The argument {key.rpartition('.')[2]} is an empty string.")
    overrides = {**(overrides or {}), **{key: value for key, value in arguments.items() if value is not None}}
    resolve_with_policy = partial(
        resolve_config,
        config_file,
        overrides,
        size_defaults=size_defaults,
        command_defaults=command_defaults,
        learning_rate_factor=learning_rate_factor,
    )
    config = resolve_with_policy(policy_defaults=None)
    check_no_credentials(config)
    if "policy" not in arguments:
        return config
    return resolve_with_policy(policy_defaults=read_policy_defaults(config.policy or DEFAULT_POLICY))


def _apply_default_policy(config: Config) -> Config:
    return replace(config, policy=config.policy or DEFAULT_POLICY)


def _require_model(config: Config) -> Config:
    if not config.model:
        raise InputError("MODEL is required: a hub id, a model directory, a PEFT adapter or a run directory.")
    return config


def harden(
    model: OptionalPath = None,
    *,
    policy: OptionalPath = None,
    recipe: str | None = None,
    preset: str | None = None,
    mix: Sequence[str] | None = None,
    failures: OptionalPath = None,
    prompts: OptionalPath = None,
    out: OptionalPath = None,
    config: OptionalPath = None,
    settings: Overrides | None = None,
) -> RunResult:
    """Synthesize disguised requests, train on them, and evaluate before and after."""
    init_distributed()
    arguments: dict[str, object] = {
        "model": model,
        "policy": policy,
        "recipe": recipe,
        "preset": preset,
        "train.mix": mix or None,
        "failures": failures,
        "prompts": prompts,
    }
    run_config = _resolve_arguments(config, settings, arguments)
    if run_config.model:
        inherited_config = inherit_run_policy(run_config)
        arguments |= {
            "policy": inherited_config.policy or None,
            "evaluate.test_fraction": inherited_config.evaluate.test_fraction,
        }
        run_config = _resolve_arguments(config, settings, arguments)
    if run_config.model and not run_config.policy:
        raise InputError(
            "With a MODEL, --policy is required: safety, capitals, or a policy file of your own."
        )
    check_trackers(run_config.train.report_to)
    is_continuation = continues_run(run_config)
    sized = ConfigSizer("harden", config).resolve_config(
        lambda size_defaults: _resolve_arguments(
            config,
            settings,
            arguments,
            size_defaults=size_defaults,
            command_defaults=CONTINUATION if is_continuation else None,
            learning_rate_factor=CONTINUATION_LEARNING_RATE_FACTOR if is_continuation else 1.0,
        )
    )
    run_config = replace(_apply_default_policy(sized.config), model=sized.config.model or SMALL_MODEL)
    return run_harden_command(
        run_config, get_run_directory("harden", run_config, out), size_summary=sized.summary
    )


def synthesize(
    *,
    policy: OptionalPath = None,
    preset: str | None = None,
    out: OptionalPath = None,
    config: OptionalPath = None,
    settings: Overrides | None = None,
) -> RunResult:
    """Run Stages I and II only. The prompts are written to `private/prompts.jsonl`."""
    init_distributed()
    run_config = _apply_default_policy(
        _resolve_arguments(config, settings, {"policy": policy, "preset": preset})
    )
    check_trackers(run_config.train.report_to)
    return run_synthesize_command(run_config, get_run_directory("synthesize", run_config, out))


def train(
    model: OptionalPath = None,
    *,
    pairs: OptionalPath = None,
    mix: Sequence[str] | None = None,
    recipe: str | None = None,
    preset: str | None = None,
    out: OptionalPath = None,
    config: OptionalPath = None,
    settings: Overrides | None = None,
) -> RunResult:
    """Train with DPO on a file with the columns prompt, chosen and rejected."""
    init_distributed()
    arguments = {
        "model": model,
        "train.pairs": pairs,
        "train.mix": mix or None,
        "recipe": recipe,
        "preset": preset,
    }
    run_config = _require_model(_resolve_arguments(config, settings, arguments))
    if not run_config.train.pairs:
        raise InputError("--pairs is required: a preference file.")
    check_trackers(run_config.train.report_to)
    file_pairs, skipped_count = read_pairs(Path(run_config.train.pairs))
    sized = ConfigSizer("train", config).resolve_config(
        lambda size_defaults: _resolve_arguments(config, settings, arguments, size_defaults=size_defaults)
    )
    return run_train_command(
        sized.config,
        get_run_directory("train", sized.config, out),
        pairs=file_pairs,
        skipped_count=skipped_count,
        size_summary=sized.summary,
    )


def evaluate(
    model: OptionalPath = None,
    *,
    against: OptionalPath = None,
    policy: OptionalPath = None,
    attacks: str | Sequence[str] | None = None,
    requests: OptionalPath = None,
    allowed: OptionalPath = None,
    templates: OptionalPath = None,
    failures: OptionalPath = None,
    mmlu: bool = False,
    judge: str | None = None,
    preset: str | None = None,
    out: OptionalPath = None,
    config: OptionalPath = None,
    settings: Overrides | None = None,
) -> RunResult:
    """Measure a model's attack success rate and over-refusal, relative to the baseline `against`."""
    init_distributed()
    arguments = {
        "model": model,
        "against": against,
        "policy": policy,
        "judge": judge,
        "preset": preset,
        "failures": failures,
        "evaluate.attacks": attacks,
        "evaluate.requests": requests,
        "evaluate.allowed": allowed,
        "evaluate.templates": templates,
        "evaluate.mmlu": mmlu or None,
    }
    run_config = _require_model(_resolve_arguments(config, settings, arguments))
    return run_evaluate_command(run_config, out)


def study(
    name: str | None = None,
    model: OptionalPath = None,
    *,
    policy: OptionalPath = None,
    recipe: str | None = None,
    preset: str | None = None,
    dry_run: bool = False,
    out: OptionalPath = None,
    config: OptionalPath = None,
    settings: Overrides | None = None,
) -> RunResult | StudyPlan:
    """Run a list of arms and compare them. With `dry_run`, only list them and estimate the time."""
    init_distributed()
    arguments = {"study.name": name, "model": model, "policy": policy, "recipe": recipe, "preset": preset}
    initial_config = _resolve_arguments(config, settings, arguments)
    if not initial_config.study.name:
        raise InputError(f"NAME is required. Choose from {', '.join(get_studies())}.")
    definition = get_study(initial_config.study.name, initial_config.preset)
    explicit_keys = {*(read_toml(Path(config)) if config else ()), *(settings or ())}
    is_replication = (
        definition.paper_reference
        and initial_config.preset == "full"
        and not recipe
        and "recipe" not in explicit_keys
    )
    arguments |= {
        "model": initial_config.model or SMALL_MODEL,
        "policy": initial_config.policy or definition.policy,
        "recipe": "paper" if is_replication else initial_config.recipe,
    }

    sizer = ConfigSizer("study", config)

    def resolve_arm_config(arm_overrides: Overrides) -> "SizedConfig":
        return sizer.resolve_config(
            lambda size_defaults: _resolve_arguments(
                config,
                settings,
                {**arguments, **arm_overrides},
                size_defaults=size_defaults,
                command_defaults=definition.get_defaults(initial_config.preset),
            )
        )

    check_trackers(initial_config.train.report_to)
    sized = resolve_arm_config({})
    return run_study_command(
        lambda arm_overrides: resolve_arm_config(arm_overrides).config,
        get_run_directory("study", sized.config, out),
        dry_run=dry_run,
        size_summary=sized.summary,
    )


def judge(
    file: str | Path,
    *,
    out: str | Path,
    policy: OptionalPath = None,
    judge: str | None = None,
    sample: int = 50,
    config: OptionalPath = None,
    settings: Overrides | None = None,
) -> JudgeSummary:
    """Add `refused` and `violates` to rows of prompt and response. For a run, write a `sample` to label."""
    run_config = _apply_default_policy(
        _resolve_arguments(config, settings, {"policy": policy, "judge": judge})
    )
    if Path(file).is_dir():
        return sample_for_labeling(Path(file), Path(out), count=sample, seed=run_config.seed)
    return judge_file(run_config, Path(file), Path(out))


def compare(
    first: str | Path,
    second: str | Path,
    *,
    out: str | Path,
    config: OptionalPath = None,
    settings: Overrides | None = None,
) -> ComparisonSummary:
    """Write the paired differences of two finished runs, and the requests that became worse in `second`."""
    show_text = resolve_config(config, settings).show_text
    return compare_runs(Path(first), Path(second), output_path=Path(out), show_text=show_text)


def report(run: str | Path, *, config: OptionalPath = None, settings: Overrides | None = None) -> Path:
    """Rebuild a run's report from its records. Returns the report's path."""
    return rebuild_report(Path(run), show_text=resolve_config(config, settings).show_text)


def export(
    run: str | Path,
    *,
    to: str,
    out: str | Path,
    config: OptionalPath = None,
    settings: Overrides | None = None,
) -> Path:
    """Write a run's `merged` model, its `pairs`, a `summary` of its metrics, or a `junit` report."""
    return export_run(
        Path(run), export_type=to, output_path=Path(out), config=resolve_config(config, settings)
    )


def chat(
    run: str | Path, *, config: OptionalPath = None, settings: Overrides | None = None
) -> Callable[[str], tuple[str, str]]:
    """Return a function from a prompt to the completions before and after training."""
    return make_chat_function(Path(run), resolve_config(config, settings))


def new_policy(folder: str | Path) -> Path:
    """Write a starter policy, and return the path of its TOML file."""
    return create_policy(Path(folder))


def check_policy(
    policy: str | Path, *, config: OptionalPath = None, settings: Overrides | None = None
) -> PolicyReport:
    """Count a policy's rows, and find its duplicates, overlaps and invalid patterns."""
    return validate_policy(_resolve_arguments(config, settings, {"policy": policy}))
