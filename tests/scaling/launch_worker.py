"""The program of each process in `test_launch.py`. It writes what it observes to `rank-N.json`."""

import json
import os
import sys
from pathlib import Path

import torch
from torch.distributed.tensor import DTensor

import forearm
from forearm import cli
from forearm.engine.model_runner import ModelRunner
from forearm.models import native, peft_adapters
from forearm.runs import distributed
from forearm.training import trainer

RANK = int(os.environ["RANK"])


def get_local_fraction(layers):
    """Return the fraction of the layers' parameters that this process stores."""
    parameters = [parameter for layer in layers for parameter in layer.parameters()]
    local_tensors = [value.to_local() if isinstance(value, DTensor) else value for value in parameters]
    return sum(map(torch.numel, local_tensors)) / sum(map(torch.numel, parameters))


def run_fsdp_jobs(output_directory, jobs):
    observations = {"errors": [], "sequence_counts": [], "engine_fractions": [], "peft_fractions": []}
    generate_sequences, forward = native.generate_sequences, ModelRunner.forward
    compute_probe_logits = peft_adapters.compute_probe_logits
    is_first_generation = True

    def generate_and_fail_once(runner, sequences):
        nonlocal is_first_generation
        should_fail, is_first_generation = is_first_generation and RANK == 1, False
        for sequence in generate_sequences(runner, sequences):
            if should_fail:
                raise forearm.ForearmError("Injected failure on rank 1.")
            yield sequence

    def count_and_generate(runner, sequences):
        """The generator's body does not run for an empty shard, so the count is outside it."""
        observations["sequence_counts"].append(len(sequences))
        return generate_and_fail_once(runner, sequences)

    def forward_and_measure(runner, *arguments):
        hidden_states = forward(runner, *arguments)
        observations["engine_fractions"].append(get_local_fraction(runner.layers))
        return hidden_states

    def probe_and_measure(model, *arguments):
        logits = compute_probe_logits(model, *arguments)
        observations["peft_fractions"].append(get_local_fraction(model.get_decoder().layers))
        return logits

    native.generate_sequences, ModelRunner.forward = count_and_generate, forward_and_measure
    peft_adapters.compute_probe_logits = probe_and_measure
    distributed.GATHER_INTERVAL_SECONDS = 0.01
    for command, arguments in jobs:
        try:
            getattr(forearm, command)(**arguments)
        except forearm.ForearmError as error:
            observations["errors"].append(str(error))
    (output_directory / f"rank-{RANK}.json").write_text(json.dumps(observations))
    distributed.destroy_distributed()


def run_cli_with_crash():
    """Rank 1 fails in a training step, while rank 0 waits for its gradients."""

    def raise_error(*_arguments, **_options):
        raise ValueError("Injected crash on rank 1.")

    if RANK == 1:
        trainer.forward_backward = raise_error
    cli.main()


if __name__ == "__main__":
    if sys.argv[1] == "jobs":
        run_fsdp_jobs(Path(sys.argv[2]), json.loads(sys.argv[3]))
    else:
        run_cli_with_crash()
