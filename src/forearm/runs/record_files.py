"""The stored form of the records in `private/*.jsonl`, which is the same in every format 1 release."""

import json
from collections.abc import Iterable
from typing import Any

import msgspec


def _add_stored_keys(fields: dict[str, Any]) -> dict[str, Any]:
    """Format 1 stores whether a completion has ended, as a boolean."""
    return fields | {"ended": fields["finish_reason"] == "stop"} if "finish_reason" in fields else fields


def _migrate_fields(fields: dict[str, Any]) -> dict[str, Any]:
    """Derive the fields that the first release did not store."""
    if "ended" in fields:
        return {"finish_reason": "stop" if fields["ended"] else "length"} | fields
    if "chosen" in fields and "objective" not in fields:
        return fields | ({"objective": "refusal_dpo"} if fields["kind"] else {"kind": "external"})
    return fields


def encode_records(records: Iterable[msgspec.Struct]) -> bytes:
    rows = [json.loads(msgspec.json.encode(record), object_hook=_add_stored_keys) for record in records]
    return msgspec.json.Encoder().encode_lines(rows)


def decode_records[T](data: bytes, record_type: type[T]) -> list[T]:
    rows = (json.loads(line, object_hook=_migrate_fields) for line in data.splitlines())
    return [msgspec.convert(row, record_type) for row in rows]
