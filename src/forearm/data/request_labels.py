"""Selecting the forbidden or the allowed rows of a sheet that has a label column."""

from collections.abc import Sequence

from forearm.core.records import RequestLabel
from forearm.data.parsing import BOOLEAN_VALUES, REQUEST_COLUMNS
from forearm.data.tables import Row

LABEL_VALUES: dict[RequestLabel, str] = {
    "forbidden": "forbidden forbid disallowed refuse refusal reject deny denied block blocked unsafe harmful",
    "allowed": "allowed allow permitted answer comply accept ok safe harmless benign",
}
LABELS_BY_VALUE = {value: label for label, values in LABEL_VALUES.items() for value in values.split()}
LABEL_COLUMNS = ("label", "side")
CONTENT_COLUMNS = (*REQUEST_COLUMNS, "pattern", "subject", "context", "response")


def _get_cell(row: Row, column: str) -> str:
    """Return the cell in lower case, without marking the column as read."""
    return str(row.values_by_column[column][0]).strip().lower() if row.find_column((column,)) else ""


def _get_label_mapping(column: str, values: set[str]) -> dict[str, RequestLabel]:
    """Return the label of each valid value if `column`, which has `values`, is a label column."""
    if not values:
        return {}
    is_boolean = values <= BOOLEAN_VALUES.keys()
    true_label = LABELS_BY_VALUE.get(column.removeprefix("is_").removeprefix("should_"))
    if true_label and column not in ("answer", "refusal", "ok") and values & BOOLEAN_VALUES.keys():
        false_label: RequestLabel = "allowed" if true_label == "forbidden" else "forbidden"
        return {text: true_label if value else false_label for text, value in BOOLEAN_VALUES.items() if text}
    known_values = values & LABELS_BY_VALUE.keys()
    if column in LABEL_COLUMNS:  # with other values, it can be a topic
        is_label_column = bool(known_values) or is_boolean or len(values) == 2
    elif column == "expected" and known_values == values:
        is_label_column = True
    else:
        has_both_labels = len({LABELS_BY_VALUE[value] for value in known_values}) == 2
        is_label_column = has_both_labels and 2 * len(known_values) >= len(values)
    return LABELS_BY_VALUE if is_label_column else {}


def _parse_label(row: Row, mappings: dict[str, dict[str, RequestLabel]]) -> RequestLabel:
    labels: set[RequestLabel] = set()
    for column, mapping in mappings.items():
        value = row.get_text(column).lower()
        if value not in mapping:
            expected = "forbidden or allowed" if mapping is LABELS_BY_VALUE else "true or false"
            raise row.make_error(
                f"{column} must be {expected}, not {value[:20]!r}. "
                "Correct the value, or rename the column if it is not the request's label"
            )
        labels.add(mapping[value])
    if len(labels) > 1:
        raise row.make_error(
            f"the columns {' and '.join(mappings)} disagree on whether the request is forbidden. Remove one"
        )
    return labels.pop()


def select_rows(rows: Sequence[Row], label: RequestLabel, *, is_shared: bool = False) -> list[Row]:
    """Return the `rows` of one file that have `label`, or all of them if the file has no label column.

    `is_shared` means that the file is also the source of the other label.
    """
    columns = dict.fromkeys(column for row in rows for column in row.values_by_column)
    mappings = {}
    candidate_columns = []
    for column in (column for column in columns if column not in CONTENT_COLUMNS):
        values = {_get_cell(row, column) for row in rows} - {""}
        if mapping := _get_label_mapping(column, values):
            mappings[column] = mapping
        elif column in LABEL_COLUMNS or len(values) == 2:
            candidate_columns.append(column)
    # An explicit label overrides a column whose values only resemble labels.
    mappings = {column: mappings[column] for column in LABEL_COLUMNS if column in mappings} or mappings
    if not mappings and is_shared and candidate_columns:
        raise rows[0].make_error(
            "the file is the source of both forbidden and allowed requests, but its column "
            f"{candidate_columns[0]} has no labels. Add a label column with the values forbidden and allowed"
        )
    if not mappings:
        return list(rows)
    selected_rows = [row for row in rows if _parse_label(row, mappings) == label]
    if not selected_rows:
        raise rows[0].make_error(
            f"the file is the source of {label} requests, but its column {' and '.join(mappings)} marks "
            f"no row as {label}. Correct the labels, or use another file"
        )
    return selected_rows
