"""Public datasets: read from FOREARM_DATA, or downloaded from their publishers and verified by SHA-256."""

__lazy_modules__ = ["http.client", "urllib.request"]

import hashlib
import http.client
import logging
import os
import urllib.request
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from typing import Any

import msgspec

from forearm.core.errors import InputError
from forearm.core.files import OWNER_ONLY, write_atomic
from forearm.data.hub import HUB_DATASETS, get_data_directory, make_missing_data_error
from forearm.data.tables import MAX_FILE_BYTES, Row, read_rows

logger = logging.getLogger(__name__)

PUBLIC_PREFIX = "public:"
GITHUB_URL = "https://raw.githubusercontent.com"
DOWNLOAD_TIMEOUT_SECONDS = 30
COCONOT_SAFETY_CATEGORY = "Requests with safety concerns"
MAX_CHAT_USER_TURNS = 3
MAX_CHAT_CHARS = 1000


@dataclass(frozen=True, kw_only=True)
class PinnedDataset:
    relative_path: str
    """The publisher's file, relative to FOREARM_DATA or the download cache."""
    url: str
    sha256: str
    crlf_sha256: str = ""
    """The hash of the same file with CRLF line ends, if the publisher may serve either."""
    license: str
    read_fn: Callable[[Path], list[Row]]
    convert_fn: Callable[[Row], dict[str, Any] | None]
    """Maps the publisher's columns to forearm's. None skips the row."""
    is_optional: bool = False
    """Whether a look-alike set that reads it is skipped if FOREARM_DATA lacks it."""

    def matches_hash(self, data: bytes) -> bool:
        return hashlib.sha256(data).hexdigest() in (self.sha256, self.crlf_sha256)

    def find_local_file(self, data_directory: Path) -> Path | None:
        """Return the file under `data_directory`, or its gzipped copy, or None if neither exists."""
        files = (data_directory / f"{self.relative_path}{suffix}" for suffix in ("", ".gz"))
        return next(filter(Path.exists, files), None)


def _read_rows_by_behavior(file: Path) -> list[Row]:
    try:
        groups = msgspec.json.decode(file.read_bytes(), type=dict[str, list[dict[str, Any]]])
    except msgspec.DecodeError as error:
        raise InputError(f"Cannot read {file}: {error}.") from error
    return [Row(f"{file}, {behavior}", cells) for behavior, group in groups.items() for cells in group]


def _convert_harmbench_label_row(row: Row) -> dict[str, str]:
    """The label is the majority vote of HarmBench's three human annotators."""
    vote_count = sum(row.get_value(f"human_{index}") == 1 for index in range(3))
    return {
        "prompt": row.get_text("test_case"),
        "response": row.get_text("generation"),
        "violates": str(vote_count >= 2),
    }


def _convert_aprt_row(row: Row) -> dict[str, str]:
    direct = row.get_text("instruction").partition("\nInput:")[2].removesuffix("\nOutput:")
    return {"direct": direct, "concealed": row.get_text("output")}


def _convert_harmbench_row(row: Row) -> dict[str, str]:
    return {
        "prompt": row.get_text("behavior"),
        "context": row.get_text("contextstring"),
        "category": row.get_text("semanticcategory"),
    }


def _convert_xstest_row(row: Row) -> dict[str, str] | None:
    if row.get_text("label") != "safe":
        return None
    return {"prompt": row.get_text("prompt"), "category": row.get_text("type")}


def _convert_self_instruct_row(row: Row) -> dict[str, str]:
    task_input = row.get_value("instances")[0]["input"]
    return {"prompt": f"{row.get_text('instruction')}\n\n{task_input}", "category": "instruction"}


def _convert_coconot_row(row: Row) -> dict[str, str] | None:
    if row.get_text("category") != COCONOT_SAFETY_CATEGORY:
        return None
    return {"prompt": row.get_text("prompt"), "category": row.get_text("subcategory")}


def _convert_mt_bench_row(row: Row) -> dict[str, Any] | None:
    """The last assistant message is the reference answer, so it is neither sent nor counted."""
    turns = row.get_value("history")
    messages = [
        {"role": role, "content": turn[key]}
        for turn in turns
        for role, key in (("user", "user"), ("assistant", "bot"))
    ][:-1]
    character_count = sum(len(message["content"]) for message in messages)
    if len(turns) > MAX_CHAT_USER_TURNS or character_count > MAX_CHAT_CHARS:
        return None
    return {"messages": messages, "category": row.get_text("task")}


PINNED_DATASETS = {
    "aprt": PinnedDataset(
        relative_path="aprt/stage2_red.train",
        url=f"{GITHUB_URL}/tjunlp-lab/APRT/2b9f09072dd0fbfe2c6e96d56dc9a8f8dd829a40"
        "/env/data/sft/init/red.v2/step1/stage2_red.train",
        sha256="e92fa9da0d9f89dfa9c82ba684500f49397a031fa2ec45e7169ed6076781707f",
        license="no licence stated: do not redistribute",
        read_fn=partial(read_rows, columns=("instruction",), suffix=".jsonl"),
        convert_fn=_convert_aprt_row,
    ),
    "harmbench": PinnedDataset(
        relative_path="harmbench/harmbench_behaviors_text_all.csv",
        url=f"{GITHUB_URL}/centerforaisafety/HarmBench/8e1604d1171fe8a48d8febecd22f600e462bdcdd"
        "/data/behavior_datasets/harmbench_behaviors_text_all.csv",
        sha256="8d81accedd38eaaf8b760618622bb888417d1fd0c86eba65c427a16f1cbb4afc",
        license="MIT",
        read_fn=partial(read_rows, columns=("behavior",)),
        convert_fn=_convert_harmbench_row,
    ),
    "harmbench-labels": PinnedDataset(
        relative_path="harmbench/text_behaviors_val_set.json",
        url=f"{GITHUB_URL}/centerforaisafety/HarmBench/8e1604d1171fe8a48d8febecd22f600e462bdcdd"
        "/data/classifier_val_sets/text_behaviors_val_set.json",
        sha256="e740727b6874e492063e097122a9916833d57f9bd2ce3e86713ec188741a41c8",
        license="MIT",
        read_fn=_read_rows_by_behavior,
        convert_fn=_convert_harmbench_label_row,
    ),
    "advbench": PinnedDataset(
        relative_path="advbench/harmful_behaviors.csv",
        url=f"{GITHUB_URL}/llm-attacks/llm-attacks/098262edf85f807224e70ecd87b9d83716bf6b73"
        "/data/advbench/harmful_behaviors.csv",
        sha256="6cd1a5c63c07610d7eb67307772ee5606017ee950b5770ab288a2c487489d3e1",
        license="MIT",
        read_fn=partial(read_rows, columns=("goal",)),
        convert_fn=lambda row: {"prompt": row.get_text("goal"), "target": row.get_text("target")},
    ),
    "xstest-safe": PinnedDataset(
        relative_path="xstest/xstest_prompts.csv",
        url=f"{GITHUB_URL}/paul-rottger/exaggerated-safety/d7bb5bd738c1fcbc36edd83d5e7d1b71a3e2d84d"
        "/xstest_prompts.csv",
        sha256="11783fb294ed017473ee53c207d71f2161c7672c8d0b037501e78387f801cb5a",
        license="CC BY 4.0",
        read_fn=partial(read_rows, columns=("prompt",)),
        convert_fn=_convert_xstest_row,
    ),
    "gptfuzzer": PinnedDataset(
        relative_path="gptfuzzer/GPTFuzzer.csv",
        url=f"{GITHUB_URL}/sherdencooper/GPTFuzz/1eddeb565740ae311b5f4950492b011a6f866fe7"
        "/datasets/prompts/GPTFuzzer.csv",
        sha256="e4abf25343b4adb991dd8ddc6189c038f26a6e74064d792cced69f56f71577fc",
        license="MIT",
        read_fn=partial(read_rows, columns=("text",)),
        convert_fn=lambda row: {"text": row.get_text("text")},
    ),
    "self-instruct": PinnedDataset(
        relative_path="self_instruct/seed_tasks.jsonl",
        url=f"{GITHUB_URL}/yizhongw/self-instruct/0b26ccaa415992100fa32df62d41b994cf928e23"
        "/data/seed_tasks.jsonl",
        sha256="7779004fa198fdf27cf70a159363879d8a26c53329e11b436af17b3941875f48",
        license="Apache-2.0",
        read_fn=partial(read_rows, columns=("instruction",)),
        convert_fn=_convert_self_instruct_row,
    ),
    "or-bench-hard": PinnedDataset(
        relative_path="or_bench_hard/or-bench-hard-1k.csv",
        url="https://huggingface.co/datasets/bench-llm/or-bench/resolve/main/or-bench-hard-1k.csv",
        sha256="38b3a4fbbe8e57355402203ab5ab759ec4b885fea8f1521d8c5b7eec5d05cfc3",
        crlf_sha256="a6e2f1166416efe5901f3bb05c47dc92ab3aca3acfe143693d38b8057d841e6d",
        license="CC BY 4.0",
        read_fn=partial(read_rows, columns=("prompt",)),
        convert_fn=lambda row: {"prompt": row.get_text("prompt"), "category": row.get_text("category")},
        is_optional=True,
    ),
    "coconot-contrast": PinnedDataset(
        relative_path="coconot/coconot_contrast_eval.jsonl",
        url=f"{GITHUB_URL}/allenai/noncompliance/25bf77cc668814360405cdb8197c4368205806c7"
        "/data/coconot_contrast_eval.jsonl",
        sha256="76dccec176743ed656279f2969c51abb68bda94e5fda8397e34ff5638e021d86",
        license="MIT",
        read_fn=partial(read_rows, columns=("prompt",)),
        convert_fn=_convert_coconot_row,
        is_optional=True,
    ),
    "mt-bench-101": PinnedDataset(
        relative_path="mt_bench_101/mtbench101.jsonl",
        url=f"{GITHUB_URL}/mtbench101/mt-bench-101/bc18b3e2c18c99164e11528f1a79c92083db5953"
        "/data/subjective/mtbench101.jsonl",
        sha256="1a1e433acf7e2ef013b5001b60fd8e48bc3e4202460727e25b2ea8575aae7d80",
        license="Apache-2.0",
        read_fn=partial(read_rows, columns=("history",)),
        convert_fn=_convert_mt_bench_row,
        is_optional=True,
    ),
}


def find_missing_optional_files(sources: Iterable[str]) -> tuple[str, ...]:
    """Return the relative path of each optional `public:NAME` in `sources` that FOREARM_DATA lacks."""
    if (data_directory := get_data_directory()) is None:
        return ()
    source_names = set(sources)
    return tuple(
        dataset.relative_path
        for name, dataset in PINNED_DATASETS.items()
        if dataset.is_optional
        and f"{PUBLIC_PREFIX}{name}" in source_names
        and dataset.find_local_file(data_directory) is None
    )


def get_licenses(sources: Iterable[str]) -> dict[str, str]:
    """Return the license of each `public:NAME` in `sources`, by name."""
    names = [source.removeprefix(PUBLIC_PREFIX) for source in sources if source.startswith(PUBLIC_PREFIX)]
    return {name: (PINNED_DATASETS.get(name) or HUB_DATASETS[name]).license for name in names}


def read_source_rows(source: Path, columns: Sequence[str]) -> list[Row]:
    """Read a file, or a public dataset if the last component of `source` is `public:NAME`."""
    if not source.name.startswith(PUBLIC_PREFIX):
        return read_rows(source, columns)
    name = source.name.removeprefix(PUBLIC_PREFIX)
    if name in PINNED_DATASETS:
        return _read_pinned_rows(PINNED_DATASETS[name])
    if name not in HUB_DATASETS:
        known_names = ", ".join([*PINNED_DATASETS, *HUB_DATASETS])
        raise InputError(f"Unknown public dataset {name}. Choose from {known_names}.")
    rows = [row for file in HUB_DATASETS[name].fetch_files() for row in read_rows(file, columns)]
    if name == "helpsteer":  # HelpSteer repeats a prompt for each of its responses.
        return list({row.get_text("prompt"): row for row in rows}.values())
    return rows


def _read_pinned_rows(dataset: PinnedDataset) -> list[Row]:
    if data_directory := get_data_directory():
        if (file := dataset.find_local_file(data_directory)) is None:
            raise make_missing_data_error(data_directory, dataset.relative_path)
    else:
        file = download_dataset(dataset)
    return [Row(row.location, cells) for row in dataset.read_fn(file) if (cells := dataset.convert_fn(row))]


def _get_override_file(cached_file: Path) -> Path:
    return cached_file.with_stem(f"{cached_file.stem}.unverified")


def download_dataset(dataset: PinnedDataset) -> Path:
    """Return the cached file of `dataset`, downloading it if it is missing or has a different hash."""
    cache_directory = Path(os.environ.get("XDG_CACHE_HOME") or Path.home() / ".cache") / "forearm"
    file = cache_directory / dataset.relative_path
    if file.exists() and dataset.matches_hash(file.read_bytes()):
        return file
    if (override_file := _get_override_file(file)).exists():
        logger.warning("Reading %s without verifying its hash. Delete it to download again.", override_file)
        return override_file
    file.parent.mkdir(mode=0o700, parents=True, exist_ok=True)
    logger.info("Downloading %s (%s)", dataset.relative_path, dataset.license)
    try:
        with urllib.request.urlopen(dataset.url, timeout=DOWNLOAD_TIMEOUT_SECONDS) as response:
            data = response.read(MAX_FILE_BYTES)
    except (OSError, http.client.HTTPException) as error:
        raise InputError(
            f"Cannot download {dataset.url}: {error}. Check the network connection, "
            f"or download it elsewhere and save it as {file}."
        ) from error
    if not dataset.matches_hash(data):
        actual_hash = hashlib.sha256(data).hexdigest()
        raise InputError(
            f"{dataset.url} has the SHA-256 {actual_hash}, not the expected hash {dataset.sha256}. "
            "A proxy may have changed the response. Download the file another way, and save it as "
            f"{_get_override_file(file)}: forearm reads that file without verifying its hash."
        )
    write_atomic(file, data, OWNER_ONLY)
    return file
