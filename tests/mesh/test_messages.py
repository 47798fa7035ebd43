"""Tests of the wire format of messages."""

import json
import math

import numpy as np
import pytest

import shoal as sh
from shoal.formats import safetensors
from shoal.mesh.transport import messages

REPORT = {"name": "null", "device": "\udc80", "samples": 3, "first_loss": "inf", "last_loss": None}
REPORT |= {"compute_seconds": 0.5, "communication_seconds": "-inf", "digest": "nan"}


def on_the_wire(kind, fields):
    return safetensors.as_bytes({}, {"kind": kind, "fields": json.dumps(fields)})


def test_the_wire_form_does_not_depend_on_the_class_name(request):
    name, messages.RankReport.__name__ = messages.RankReport.__name__, "Renamed"
    request.addfinalizer(lambda: setattr(messages.RankReport, "__name__", name))
    report = messages.RankReport("null", "\udc80", np.int64(3), math.inf, None, 0.5, -math.inf, "nan")
    _, metadata = safetensors.read(memoryview(messages.pack(report)))
    assert (metadata["kind"], json.loads(metadata["fields"])) == ("RankReport", REPORT)
    assert messages.unpack(on_the_wire("RankReport", REPORT), messages.RankReport)[0] == report


@pytest.mark.parametrize("text", ["null", "1", "inf"])
def test_optional_text_stays_text(text):
    hello = messages.Hello(text, None, text)
    assert messages.unpack(messages.pack(hello), messages.Hello)[0] == hello


@pytest.mark.parametrize(
    ("fields", "message"),
    [
        (REPORT | {"more": 1}, "'more' is unknown"),
        (REPORT | {"samples": 2**64}, "Expected `int`.*samples"),
        (REPORT | {"samples": "3"}, "Expected `int`.*samples"),
        (REPORT | {"name": 1}, "Expected `str`.*name"),
        ({}, "missing required field `name`"),
        ([], "Expected `object`"),
    ],
)
def test_a_malformed_field_is_named(fields, message):
    with pytest.raises(sh.ShoalError, match=f"a message is malformed: .*{message}"):
        messages.unpack(on_the_wire("RankReport", fields), messages.RankReport)
