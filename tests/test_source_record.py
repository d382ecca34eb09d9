"""The record of a data set's origin."""

import json

from fastladder.provenance import Source


def test_source_round_trips_through_json():
    source = Source("r16", {"reddening": 0.39}, {"a.csv": "00"}, ("Riess",), "Mind.", blinded=True)
    cut = source.append_history("cuts", {"max_period": 60}).append_history(
        "cuts", {"min_period": 10}
    )
    record = json.loads(json.dumps(cut.to_dict()))
    assert record["cuts"] == [{"max_period": 60}, {"min_period": 10}]
    assert Source.from_dict(record) == cut
    assert not source.history
    assert Source().to_dict() == {}
