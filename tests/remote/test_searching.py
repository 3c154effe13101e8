"""Indexes on an object store."""

from search.brute_force import clusters, recall

import featurestore as fst


def test_an_uploaded_index_is_used(bucket, path, rng):
    fst.write(path, {"x": (x := clusters(rng, 300))})
    fst.build_index(path)
    bucket.upload(path)
    assert recall(bucket.open()["x"], x, x[:5]) >= 0.95


def test_an_audit_needs_no_right_to_list_the_bucket(bucket, s3, rng):
    store = bucket.write({"x": clusters(rng, 50)[[*range(50), 7]]})
    s3.fault = lambda seen: 403 if ".fst-index" in seen.key else None
    assert store.audit()["duplicate_of"].tolist() == [-1] * 50 + [7]
