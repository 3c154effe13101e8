"""Indexes on an object store."""

from search.brute_force import clusters, recall

import featurestore as fst


def is_index_read(seen):
    return seen.method == "GET" and ".fst-index" in seen.key


def test_an_uploaded_index_is_used_and_fetched_once(bucket, s3, path, rng):
    fst.write(path, {"x": (x := clusters(rng, 300))})
    fst.build_index(path)
    bucket.upload(path)
    assert recall(bucket.open()["x"], x, x[:5]) >= 0.95
    ranges = [seen.range.removeprefix("bytes=") for seen in s3.seen if is_index_read(seen)]
    spans = [text.split("-") for text in ranges if not text.startswith("-")]
    size = (path / "x/.fst-index-cosine").stat().st_size
    assert sum(int(last) - int(first) + 1 for first, last in spans) == size


def test_an_audit_needs_no_right_to_list_the_bucket(bucket, s3, rng):
    store = bucket.write({"x": clusters(rng, 50)[[*range(50), 7]]})
    s3.fault = lambda seen: 403 if ".fst-index" in seen.key else None
    assert store.audit()["duplicate_of"].tolist() == [-1] * 50 + [7]
