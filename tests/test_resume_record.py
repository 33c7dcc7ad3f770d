import json

import pytest

from bulkhead import RequestOutput, ResumeRecord, SampleOutput
from bulkhead.errors import InvalidArgument


def test_a_record_adds_up_outputs_keeps_its_first_token_and_survives_json():
    record, many = ResumeRecord(), list(range(70_000))
    record.add(RequestOutput("a", [], [SampleOutput(0, "é", [1], None, -1.0)], resume_token="first"))
    record.add(RequestOutput("a", [], [SampleOutput(0, "ab", many, None, -2.5)], resume_token="later"))
    sample = {"token_ids": [1, *many], "text_bytes": 4, "cumulative_logprob": -2.5}
    wire = {"token": "first", "samples": [sample]}
    assert json.loads(record.to_json()) == wire
    assert (
        ResumeRecord.from_json(record.to_json())
        == ResumeRecord.from_json(json.dumps(wire, indent=1))
        == record
    )


@pytest.mark.parametrize(
    "ids", ["5", '"' + "1," * 70_000 + '"', "[" + "1," * 70_000 + "[2]]", "[" * 9999], ids=len
)
def test_token_ids_must_be_a_flat_list(ids):
    with pytest.raises(InvalidArgument, match=r"^INVALID_ARG: resume"):
        ResumeRecord.from_json('{"token": "", "samples": [{"text_bytes": 0, "token_ids": ' + ids + "}]}")
