"""`forearm train`: DPO on a user's preference file."""

__lazy_modules__ = ["forearm.stages.train"]

import logging
from collections.abc import Sequence
from itertools import chain
from pathlib import Path

from msgspec.structs import replace

from forearm.commands.context import RunContext, RunResult
from forearm.core.config import Config
from forearm.core.errors import InputError
from forearm.core.records import ChatOptions, PreferenceDataset, PreferencePair
from forearm.core.results import FORMAT_VERSION, Results
from forearm.data.corpora import read_corpora, sample_corpora
from forearm.stages.train import make_dpo_inputs, run_dpo_stage

logger = logging.getLogger(__name__)


def run_train_command(
    config: Config,
    run_directory: Path,
    *,
    pairs: Sequence[PreferencePair],
    skipped_count: int,
    size_summary: str,
) -> RunResult:
    """`pairs` and `skipped_count` are the output of `read_pairs` for `train.pairs`."""
    corpora = read_corpora(config.train.mix)
    if (file_fraction := 1 - sum(corpus.mix_weight for corpus in corpora)) < 1e-9:
        raise InputError("Every row of --pairs is trained on, so the --mix weights must sum to less than 1.")
    external_pairs = sample_corpora(corpora, total_count=len(pairs) / file_fraction, seed=config.seed)
    dataset = PreferenceDataset((*pairs, *chain(*external_pairs.values())))
    # Nothing is generated, so the server need not be running.
    config = replace(config, remote=replace(config.remote, server=""))
    context = RunContext.from_config(config, run_directory)
    context.models.resolve_model(config.model, requires_weights=True)
    model = context.models.get_native_model(config.model).with_chat_options(ChatOptions())
    model.check_trainable()
    with context.open_run(policy=None) as provenance:
        logger.info(size_summary)
        training = run_dpo_stage(context.cache, make_dpo_inputs(model, dataset, config))
        results = Results(
            format=FORMAT_VERSION,
            command="train",
            seconds=context.get_stage_seconds(),
            train=replace(training.output, unpaired=skipped_count),
        )
        return context.write_run(
            results,
            policy=None,
            provenance=provenance,
            private_records={"pairs": dataset.pairs},
            dataset_names=[config.train.pairs, *external_pairs],
            adapter_directory=training.directory / "adapter",
        )
