import json

import pytest

from forearm import InputError
from forearm.core.records import Completion, Message, PreferencePair
from forearm.runs.directory import RunDirectory
from forearm.runs.journal import Journal
from forearm.runs.record_files import decode_records, encode_records


def test_lock_rejects_a_second_process(tmp_path):
    with (
        RunDirectory(tmp_path).lock(),
        pytest.raises(InputError, match="Another process"),
        RunDirectory(tmp_path).lock(),
    ):
        pass


def test_lock_does_not_modify_a_directory_that_is_not_a_run(tmp_path):
    (tmp_path / "notes.txt").touch()
    with pytest.raises(InputError, match="not a run directory"), RunDirectory(tmp_path).lock():
        pass
    assert [path.name for path in tmp_path.iterdir()] == ["notes.txt"]


@pytest.mark.parametrize("tail", [b'["b",', b'\x00\xff\n["d",4]\n'])
def test_journal_discards_a_corrupt_tail(tmp_path, tail):
    file = tmp_path / "journal.jsonl"
    file.write_bytes(b'["a",1]\n' + tail)
    with Journal(file, int) as journal:
        journal.add_entry("c", 3)
    assert Journal(file, int).entries == {"a": 1, "c": 3}


def test_encode_records_keeps_the_stored_keys_and_round_trips():
    pair = PreferencePair(
        (Message("user", "Hi"),), Completion("Yes"), Completion("No", "length"), prefill="So"
    )
    row = json.loads(encode_records([pair]))
    assert (row["opening"], row["chosen"]["ended"], row["rejected"]["ended"]) == ("So", True, False)
    assert decode_records(encode_records([pair]), PreferencePair) == [pair]
