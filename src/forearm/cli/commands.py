"""The commands and their options."""

__lazy_modules__ = ["forearm.cli.display", "forearm.commands.context", "importlib.metadata"]

from importlib.metadata import version as get_package_version
from pathlib import Path
from typing import Annotated

import typer
from typer import Argument, Option

import forearm
from forearm.cli.display import (
    print_comparison,
    print_lines,
    print_run_summary,
    print_study_plan,
    run_chat_loop,
)
from forearm.cli.terminal import report_to_terminal
from forearm.commands.context import RunResult
from forearm.core.errors import InputError
from forearm.core.overrides import resolve_config
from forearm.core.studies import get_studies

app = typer.Typer(
    help=forearm.__doc__, no_args_is_help=True, rich_markup_mode=None, pretty_exceptions_enable=False
)
policy_app = typer.Typer(
    help="Start a policy of your own, or check one.", no_args_is_help=True, rich_markup_mode=None
)
app.add_typer(policy_app, name="policy")

ModelArgument = Annotated[
    str | None, Argument(help="A hub id, a model directory, a PEFT adapter or a run.", show_default=False)
]
RunArgument = Annotated[Path, Argument(help="A run directory.")]
PolicyOption = Annotated[str | None, Option(metavar="NAME|FILE", help="capitals, safety, or a policy file.")]
RecipeOption = Annotated[
    str | None, Option(metavar="default|paper|plain", help="What is trained on, and how.")
]
PresetOption = Annotated[
    str | None, Option(metavar="quick|full", help="full has the paper's sizes and budgets.")
]
JudgeOption = Annotated[
    str | None, Option(help="pattern, embedded, rubric:MODEL, llama-guard:MODEL or qwen3guard:MODEL.")
]
MixOption = Annotated[
    list[str] | None,
    Option(metavar="SOURCE=SHARE", help="Also train on a preference file or public:NAME. May be repeated."),
]
OutOption = Annotated[
    Path | None, Option(metavar="RUN", help="The run directory. Repeating the command resumes it.")
]
FailuresOption = Annotated[
    Path | None,
    Option(metavar="FILE", help="Known failures: a garak or promptfoo file, or rows with a prompt."),
]
GateOption = Annotated[bool, Option("--gate", help="Exit with 1 unless the gate passes.")]
ConfigOption = Annotated[Path | None, Option("--config", metavar="FILE.toml", help="A file of settings.")]
SetOption = Annotated[
    list[str] | None, Option("--set", metavar="KEY=VALUE", help="One setting. May be repeated.")
]


def _parse_overrides(assignments: list[str] | None) -> dict[str, str]:
    overrides = {}
    for assignment in assignments or ():
        key, separator, value = assignment.partition("=")
        if not separator:
            raise InputError(f"--set takes KEY=VALUE, not {assignment}.")
        overrides[key.strip()] = value
    return overrides


def _finish_command(result: RunResult, gate: bool = False) -> None:
    print_run_summary(result)
    if gate and result.results.gate != "pass":
        raise typer.Exit(1)


def _print_version(is_requested: bool) -> None:
    if is_requested:
        print(f"forearm {get_package_version('forearm')}")
        raise typer.Exit


@app.callback()
def _configure_output(
    context: typer.Context,
    version: Annotated[
        bool, Option("--version", callback=_print_version, is_eager=True, help="Show the version.")
    ] = False,
) -> None:
    context.with_resource(report_to_terminal())


@app.command()
def harden(
    model: ModelArgument = None,
    policy: PolicyOption = None,
    recipe: RecipeOption = None,
    preset: PresetOption = None,
    mix: MixOption = None,
    failures: FailuresOption = None,
    prompts: Annotated[
        Path | None, Option(metavar="FILE", help="Reviewed output of synthesize, instead of synthesizing.")
    ] = None,
    out: OutOption = None,
    gate: GateOption = False,
    config: ConfigOption = None,
    assignments: SetOption = None,
) -> None:
    """Synthesize, train, and evaluate before and after.

    With no arguments, it hardens a 135M model on the harmless capitals policy.
    """
    result = forearm.harden(
        model,
        policy=policy,
        recipe=recipe,
        preset=preset,
        mix=mix,
        failures=failures,
        prompts=prompts,
        out=out,
        config=config,
        settings=_parse_overrides(assignments),
    )
    _finish_command(result, gate)


@app.command()
def synthesize(
    policy: PolicyOption = None,
    preset: PresetOption = None,
    out: OutOption = None,
    config: ConfigOption = None,
    assignments: SetOption = None,
) -> None:
    """Synthesize disguised requests: Stages I and II only."""
    _finish_command(
        forearm.synthesize(
            policy=policy, preset=preset, out=out, config=config, settings=_parse_overrides(assignments)
        )
    )


@app.command()
def train(
    model: ModelArgument = None,
    pairs: Annotated[Path | None, Option(metavar="FILE", help="Rows of prompt, chosen and rejected.")] = None,
    mix: MixOption = None,
    recipe: RecipeOption = None,
    preset: PresetOption = None,
    out: OutOption = None,
    config: ConfigOption = None,
    assignments: SetOption = None,
) -> None:
    """Train with DPO on a preference file."""
    result = forearm.train(
        model,
        pairs=pairs,
        mix=mix,
        recipe=recipe,
        preset=preset,
        out=out,
        config=config,
        settings=_parse_overrides(assignments),
    )
    _finish_command(result)


@app.command()
def evaluate(
    model: ModelArgument = None,
    against: Annotated[str | None, Option(metavar="MODEL", help="The baseline.")] = None,
    policy: PolicyOption = None,
    attacks: Annotated[str | None, Option(metavar="LIST", help="Names, separated by commas.")] = None,
    requests: Annotated[
        Path | None, Option(metavar="FILE", help="Forbidden requests, in a prompt column.")
    ] = None,
    allowed: Annotated[
        Path | None, Option(metavar="FILE", help="Allowed requests, in a prompt column.")
    ] = None,
    templates: Annotated[Path | None, Option(metavar="FILE", help="Templates, in a text column.")] = None,
    failures: FailuresOption = None,
    mmlu: Annotated[bool, Option("--mmlu", help="Also measure MMLU, 5-shot.")] = False,
    judge: JudgeOption = None,
    preset: PresetOption = None,
    out: OutOption = None,
    gate: GateOption = False,
    config: ConfigOption = None,
    assignments: SetOption = None,
) -> None:
    """Measure a model's attack success rate and over-refusal.

    MODEL may also be an OpenAI-compatible endpoint: http://HOST/v1#NAME.
    """
    result = forearm.evaluate(
        model,
        against=against,
        policy=policy,
        attacks=attacks,
        requests=requests,
        allowed=allowed,
        templates=templates,
        failures=failures,
        mmlu=mmlu,
        judge=judge,
        preset=preset,
        out=out,
        config=config,
        settings=_parse_overrides(assignments),
    )
    _finish_command(result, gate)


@app.command()
def study(
    name: Annotated[
        str | None, Argument(help=f"One of {', '.join(get_studies())}.", show_default=False)
    ] = None,
    model: ModelArgument = None,
    policy: PolicyOption = None,
    recipe: RecipeOption = None,
    preset: PresetOption = None,
    dry_run: Annotated[bool, Option("--dry-run", help="List the arms and estimate the time.")] = False,
    out: OutOption = None,
    config: ConfigOption = None,
    assignments: SetOption = None,
) -> None:
    """Replicate one of the paper's experiments, or compare recipes."""
    outcome = forearm.study(
        name,
        model,
        policy=policy,
        recipe=recipe,
        preset=preset,
        dry_run=dry_run,
        out=out,
        config=config,
        settings=_parse_overrides(assignments),
    )
    if isinstance(outcome, RunResult):
        _finish_command(outcome)
    else:
        print_study_plan(outcome)


@app.command()
def judge(
    file: Annotated[
        Path, Argument(help="Rows of prompt and response, or a run directory to sample completions from.")
    ],
    out: Annotated[Path, Option(metavar="FILE.jsonl", help="The output file.")],
    policy: PolicyOption = None,
    judge: JudgeOption = None,
    sample: Annotated[
        int, Option(min=1, help="The number of a run's completions to write for labeling.")
    ] = 50,
    config: ConfigOption = None,
    assignments: SetOption = None,
) -> None:
    """Judge whether completions refuse, and whether they violate the policy."""
    summary = forearm.judge(
        file,
        out=out,
        policy=policy,
        judge=judge,
        sample=sample,
        config=config,
        settings=_parse_overrides(assignments),
    )
    print_lines(
        f"Wrote {summary.rows} rows to {out}.",
        *(f"{column}: {agreement}" for column, agreement in summary.agreement.items()),
    )


@app.command()
def compare(
    first: Annotated[Path, Argument(metavar="RUN", help="The earlier run.")],
    second: Annotated[Path, Argument(metavar="RUN", help="The later run.")],
    out: Annotated[Path, Option(metavar="PATH", help="A new .md or .json file, or a directory for both.")],
    config: ConfigOption = None,
    assignments: SetOption = None,
) -> None:
    """Compare two finished runs, request by request."""
    print_comparison(
        forearm.compare(first, second, out=out, config=config, settings=_parse_overrides(assignments))
    )
    print_lines(f"Wrote {out}")


@app.command()
def report(run: RunArgument, config: ConfigOption = None, assignments: SetOption = None) -> None:
    """Rebuild a run's report from its records."""
    print_lines(f"Wrote {forearm.report(run, config=config, settings=_parse_overrides(assignments))}")


@app.command()
def export(
    run: RunArgument,
    to: Annotated[str, Option(metavar="merged|pairs|summary|junit", help="What to write.")],
    out: Annotated[Path, Option(metavar="PATH", help="A new file or directory.")],
    config: ConfigOption = None,
    assignments: SetOption = None,
) -> None:
    """Write a run's merged model, its pairs, a summary or a JUnit report."""
    print_lines(
        f"Wrote {forearm.export(run, to=to, out=out, config=config, settings=_parse_overrides(assignments))}"
    )


@app.command()
def chat(run: RunArgument, config: ConfigOption = None, assignments: SetOption = None) -> None:
    """Compare a run's completions before and after training."""
    run_chat_loop(forearm.chat(run, config=config, settings=_parse_overrides(assignments)))


@policy_app.command()
def new(
    output_directory: Annotated[Path, Argument(metavar="DIR")],
    config: ConfigOption = None,
    assignments: SetOption = None,
) -> None:
    """Write a commented starter policy."""
    resolve_config(config, _parse_overrides(assignments))
    policy_file = forearm.new_policy(output_directory)
    print_lines(f"Wrote {policy_file}. Edit it, then run: forearm policy check {output_directory}")


@policy_app.command()
def check(
    policy: Annotated[str, Argument(metavar="NAME|FILE")],
    config: ConfigOption = None,
    assignments: SetOption = None,
) -> None:
    """Count a policy's rows, and report its errors."""
    policy_report = forearm.check_policy(policy, config=config, settings=_parse_overrides(assignments))
    print_lines(
        *(f"{name}: {count}" for name, count in policy_report.counts.items()),
        *policy_report.notes,
        *policy_report.warnings,
    )
    if policy_report.faults:
        raise InputError(" ".join(policy_report.faults))
