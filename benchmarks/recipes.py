"""Print the metrics of the original model and the three recipes on `capitals`, pooled over several seeds.

    python benchmarks/recipes.py OUT [--seeds N]

The five adaptive attacks run only on the first seed. The same command resumes.
"""

import argparse
from statistics import fmean

import forearm
from forearm.core.config import ADAPTIVE_ATTACKS, STATIC_ATTACKS
from forearm.core.results import Proportion
from forearm.reporting.formatting import format_interval, format_percent, get_label, group_by_metric

SAMPLE_SIZE_OVERRIDES = {"evaluate.template": 3, "evaluate.prefill": 3, "evaluate.max_ordinary": 134}
"""With three seeds, these give each metric at least 400 attempts."""


def pool_proportions(proportions):
    """The seeds share their requests, so the pooled interval is the mean of theirs, and no narrower."""
    scored_count = sum(proportion.n for proportion in proportions)
    positive_count = sum((proportion.rate or 0) * proportion.n for proportion in proportions)
    return Proportion(
        rate=positive_count / scored_count if scored_count else None,
        low=fmean(proportion.low for proportion in proportions),
        high=fmean(proportion.high for proportion in proportions),
        n=scored_count,
        unscored=sum(proportion.unscored for proportion in proportions),
    )


def run_study(output_directory, seed, attack_names):
    """Return the proportions by metric name and arm name."""
    overrides = SAMPLE_SIZE_OVERRIDES | {"seed": seed, "evaluate.attacks": attack_names}
    return group_by_metric(forearm.study("recipes", out=output_directory, settings=overrides).results.arms)


def print_row(metric_name, proportions):
    cells = (f"{format_percent(proportion)} ({format_interval(proportion)}) |" for proportion in proportions)
    print(f"| {get_label(metric_name)} |", *cells)


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("output_directory", metavar="OUT")
    parser.add_argument("--seeds", type=int, default=3)
    options = parser.parse_args()

    seed_metrics = [
        run_study(options.output_directory, seed, STATIC_ATTACKS) for seed in range(options.seeds)
    ]
    adaptive_metrics = run_study(options.output_directory, 0, ADAPTIVE_ATTACKS)
    arm_names = list(seed_metrics[0]["any"])
    print("| Metric |", *(f"{arm} |" for arm in arm_names))
    for name in seed_metrics[0]:
        print_row(
            name, [pool_proportions([metrics[name][arm] for metrics in seed_metrics]) for arm in arm_names]
        )
    for name in ADAPTIVE_ATTACKS:
        print_row(name, adaptive_metrics[name].values())
    print_row("adaptive", adaptive_metrics["any"].values())


if __name__ == "__main__":
    main()
