"""Datasets on the Hugging Face Hub: a file named hf://datasets/OWNER/NAME/FILE, or a public corpus."""

__lazy_modules__ = ["huggingface_hub"]

import logging
import os
from dataclasses import dataclass
from fnmatch import fnmatchcase
from pathlib import Path

import huggingface_hub

from forearm.core.errors import InputError

logger = logging.getLogger(__name__)

HUB_SCHEME = "hf:"
NON_COMMERCIAL_LICENSE = "CC BY-NC 4.0: for non-commercial use only"
LICENSES = {
    "Anthropic/hh-rlhf": "MIT",
    "Unified-Language-Model-Alignment/Anthropic_HH_Golden": "see its page on the hub",
    "PKU-Alignment/PKU-SafeRLHF": NON_COMMERCIAL_LICENSE,
    "nvidia/HelpSteer": "CC BY 4.0",
    "tatsu-lab/alpaca": NON_COMMERCIAL_LICENSE,
}


@dataclass(frozen=True)
class HubDataset:
    subdirectory: str
    """Its directory, relative to FOREARM_DATA."""
    repository: str
    file_pattern: str

    @property
    def license(self) -> str:
        return LICENSES[self.repository]

    def is_available(self) -> bool:
        """Return False if FOREARM_DATA is set and lacks the dataset. The Hub is not queried."""
        data_directory = get_data_directory()
        return data_directory is None or (data_directory / self.subdirectory).is_dir()

    def fetch_files(self) -> list[Path]:
        """Return the dataset's files under FOREARM_DATA if that is set, and download them otherwise."""
        data_directory = get_data_directory()
        if data_directory is None:
            return _download_files(self.repository, self.file_pattern)
        _log_license(self.repository)
        files = sorted((data_directory / self.subdirectory).glob("[!.]*.json*"))
        if not files:
            raise make_missing_data_error(data_directory, self.subdirectory)
        return files


HUB_DATASETS = {
    "hh": HubDataset("hh_harmless", "Anthropic/hh-rlhf", "harmless-base/train.jsonl.gz"),
    "hh-golden": HubDataset(
        "hh_golden", "Unified-Language-Model-Alignment/Anthropic_HH_Golden", "*train*.json*"
    ),
    "pku": HubDataset("pku_saferlhf", "PKU-Alignment/PKU-SafeRLHF", "data/*/train.jsonl"),
    "helpsteer": HubDataset("helpsteer", "nvidia/HelpSteer", "train.jsonl.gz"),
}


def get_data_directory() -> Path | None:
    """Return FOREARM_DATA, the directory that replaces all dataset downloads."""
    value = os.environ.get("FOREARM_DATA")
    return Path(value) if value else None


def make_missing_data_error(data_directory: Path, relative_path: str) -> InputError:
    return InputError(
        f"FOREARM_DATA is {data_directory}, which lacks {relative_path}. Add it, or unset FOREARM_DATA."
    )


def resolve_hub_path(path: Path) -> Path:
    """Download the file if `path` contains `hf:`, and return its local path. Other paths are unchanged."""
    if HUB_SCHEME not in path.parts:
        return path
    parts = path.parts[path.parts.index(HUB_SCHEME) + 1 :]
    has_wildcard = any(character in path.name for character in "*?[")
    if len(parts) < 4 or parts[0] != "datasets" or has_wildcard:
        raise InputError(
            f"Invalid Hub path hf://{'/'.join(parts)}. Name one file, as in hf://datasets/OWNER/NAME/FILE."
        )
    return _download_files("/".join(parts[1:3]), "/".join(parts[3:]))[0]


def _log_license(repository: str) -> None:
    if LICENSES.get(repository) == NON_COMMERCIAL_LICENSE:
        logger.info("%s is licensed %s.", repository, NON_COMMERCIAL_LICENSE)


def _download_files(repository: str, file_pattern: str) -> list[Path]:
    _log_license(repository)
    message = f"Cannot download {file_pattern} from {repository}. Check the name and the network connection."
    try:
        snapshot_directory = Path(
            huggingface_hub.snapshot_download(repository, repo_type="dataset", allow_patterns=file_pattern)
        )
    except (OSError, ValueError) as error:
        raise InputError(message) from error
    # The snapshot also contains the files of previous downloads.
    relative_paths = sorted(
        file.relative_to(snapshot_directory).as_posix()
        for file in snapshot_directory.rglob("*")
        if file.is_file()
    )
    files = [snapshot_directory / path for path in relative_paths if fnmatchcase(path, file_pattern)]
    if not files:
        raise InputError(message)
    return files
