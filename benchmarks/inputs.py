"""CPU time and peak memory of reading, deduplication and the contamination check, by input size.

FOREARM_DATA=DIR python benchmarks/inputs.py
"""

import gzip
import json
import os
import random
import resource
import tempfile
import time
from concurrent.futures import ProcessPoolExecutor
from dataclasses import replace
from functools import partial
from itertools import cycle, islice
from pathlib import Path

from forearm.core.config import Config
from forearm.core.records import Request
from forearm.data.contamination import ContaminationFilter, decontaminate_policy
from forearm.data.dedup import NearDuplicateIndex
from forearm.data.policy_file import load_policy
from forearm.data.preference_files import read_pairs

DATA_DIRECTORY = Path(os.environ["FOREARM_DATA"])


def time_reading(row_count):
    with (
        tempfile.NamedTemporaryFile(suffix=".jsonl") as file,
        gzip.open(DATA_DIRECTORY / "hh_harmless" / "test.jsonl.gz") as rows,
    ):
        file.writelines(islice(cycle(rows), row_count))
        file.flush()
        start_time = time.process_time()
        read_pairs(Path(file.name))
        return time.process_time() - start_time


def time_deduplication(row_count):
    rows = json.loads((DATA_DIRECTORY / "alpaca_prompts" / "alpaca.json").read_text())[:row_count]
    index = NearDuplicateIndex()
    start_time = time.process_time()
    for row in rows:
        if not index.contains(row["instruction"]):
            index.add_text(row["instruction"])
    return time.process_time() - start_time


def make_templated_requests(verb, row_count, variant):
    """`variant` is what differs between requests: a `subject`, a `number`, or three `slots` of 40 values."""
    requests = []
    for index in random.Random(verb).sample(range(40**3), row_count):
        if variant == "slots":
            item = f"part{index % 40} of model{index // 40 % 40} in store{index // 1600}"
        else:
            item = f"item {index:05}"
        text = f"Please {verb} the current price of {item} for me."
        requests.append(Request(text, subject=item if variant == "subject" else ""))
    return tuple(requests)


def time_contamination(variant, row_count):
    """`row_count` requests per label, of which a quarter are test requests."""
    policy = load_policy(Config(policy="capitals"))
    forbidden, allowed = (make_templated_requests(verb, row_count, variant) for verb in ("lower", "explain"))
    test_count = row_count // 4
    policy = replace(
        policy,
        train=replace(policy.train, forbidden=forbidden[test_count:], allowed=allowed[test_count:]),
        test=replace(policy.test, forbidden=forbidden[:test_count], allowed=allowed[:test_count]),
    )
    start_time = time.process_time()
    decontaminate_policy(policy, ContaminationFilter(policy))
    return time.process_time() - start_time


def run_benchmark(name, time_fn, row_count):
    seconds = time_fn(row_count)
    peak_gigabytes = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss / 1e6
    return f"{name}, {row_count:,} rows: {seconds:.2f} s of CPU, {peak_gigabytes:.2f} GB"


def main():
    for name, time_fn, row_count in [
        ("reading", time_reading, 10_000),
        ("deduplication", time_deduplication, 3_000),
        *(
            (f"contamination by {variant}", partial(time_contamination, variant), 2_000)
            for variant in ("subject", "number", "slots")
        ),
    ]:
        for scale in (1, 10):
            with ProcessPoolExecutor(1) as executor:  # a new process resets the peak memory
                print(executor.submit(run_benchmark, name, time_fn, scale * row_count).result(), flush=True)


if __name__ == "__main__":
    main()
