"""Versioned JSON records."""

import json
import math
from dataclasses import dataclass, field

import pytest
from hypothesis import given
from hypothesis import strategies as st

from srcli.errors import SrcliError
from srcli.records import RecordFormat


@dataclass
class Row:
    loss: float


@dataclass
class Log:
    name: str
    rows: list[Row] = field(default_factory=list)


LOG_FORMAT = RecordFormat(
    Log, "log", 3, {2: lambda fields: {"name": fields["title"]}, 1: lambda fields: {"title": fields["label"]}}
)


@given(st.text(st.characters()), st.lists(st.floats(allow_nan=False)))
def test_a_record_round_trips(name, losses):
    log = Log(name, [Row(loss) for loss in losses])
    assert LOG_FORMAT.load(LOG_FORMAT.dump(log)) == log


def test_nan_and_undecodable_filenames_round_trip():
    log = LOG_FORMAT.load(LOG_FORMAT.dump(Log("caf\udce9.png", [Row(math.nan)])))
    assert log.name == "caf\udce9.png"
    assert math.isnan(log.rows[0].loss)


@pytest.mark.parametrize(("version", "key"), [(1, "label"), (2, "title"), (3, "name")])
def test_migrations_run_in_order_from_the_stored_version(version, key):
    assert LOG_FORMAT.load(json.dumps({"format": version, key: "a"})) == Log("a")


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ('{"format": 4, "name": "a"}', "format 4 .* upgrade srcli"),
        ('{"format": 3, "name": "a", "rows": [{"loss": "low"}]}', r"damaged \(rows.0.loss"),
        ('{"format": 3, "name": "a", "unknown": 1}', r"damaged \(unknown"),
        ('{"format": 3}', r"damaged \(name"),
        ('{"format": 1}', "log is damaged"),
        ('{"format": 3, "na', "log is damaged"),
        ("[]", "log is damaged"),
    ],
)
def test_an_unreadable_record_raises_an_error_with_the_cause(text, message):
    with pytest.raises(SrcliError, match=message):
        LOG_FORMAT.load(text)
