"""`draw` and `crop` on an object store."""

import pytest
from oracles import assert_same

import featurestore as fst


@pytest.mark.parametrize("options", [{"draw": {"x": 1}}, {"draw": {"x": 2}}, {"crop": {"x": 50}}])
def test_few_items_are_the_same_as_from_a_disk_and_fetch_little(s3, bucket, path, rng, options):
    data = {"x": rng.random((3, 4096, 64), "f4")}
    local = fst.write(path, data, ragged="x", compression="none", chunk_size="16KB")
    bucket.upload(path)
    s3.reset()
    ours, expected = (next(s.batches(3, seed=5, pad=0, **options)) for s in (bucket.open(), local))
    assert_same(ours["x"], expected["x"])
    assert sum(seen.size for seen in s3.seen) < data["x"].nbytes / 2
