"""Renewed keys are used, and a client that cannot put conditionally is refused."""

import pytest
from oracles import assert_holds
from s3_server import SECRET

import featurestore as fst
from featurestore._read import remote
from featurestore._storage.clients import client_for


@pytest.fixture(params=["environment", "file"])
def renew(request, s3, monkeypatch, tmp_path):
    """Give out a new key, and let the earlier one expire."""

    def renew(key):
        if request.param == "environment":
            monkeypatch.setenv("AWS_ACCESS_KEY_ID", key)
            monkeypatch.setenv("AWS_SECRET_ACCESS_KEY", SECRET)
        else:
            file = tmp_path / "credentials"
            file.write_text(f"[default]\naws_access_key_id={key}\naws_secret_access_key={SECRET}\n")
            monkeypatch.setenv("AWS_SHARED_CREDENTIALS_FILE", str(file))
        s3.accounts = {key: SECRET}

    return renew


def without_keys(s3):
    return {name: value for name, value in s3.options.items() if name not in ("key", "secret")}


def test_renewed_keys_are_used(s3, bucket, data, renew):
    bucket.write(data)
    renew("dummy-old")
    store = fst.open(bucket.url, storage_options=without_keys(s3))
    assert s3.seen[-1].access_key == "dummy-old"
    renew("dummy-newer")
    remote.forget()
    assert_holds(store, data)
    assert_holds(fst.open(bucket.url, storage_options=without_keys(s3)), data)
    s3.accounts = {}
    with pytest.raises(PermissionError, match="Check the credentials"):
        store["x"][:]


@pytest.mark.parametrize("renew", ["file"], indirect=True)
def test_a_running_worker_follows_the_credentials_file(s3, bucket, rng, renew):
    bucket.write({"x": rng.normal(size=(2000, 256)).astype("f4")})
    renew("dummy-old")
    store = fst.open(bucket.url, storage_options=without_keys(s3))
    with fst.torch.loader(store, 500, num_workers=1, memory="2MB") as loader:
        assert len(list(loader)) == 4
        renew("dummy-newer")
        assert sum(len(list(loader)) for _ in range(5)) == 20


def test_a_client_that_would_drop_the_condition_does_not_write(s3, bucket, data, monkeypatch):
    model = client_for(bucket.write(data)._view.snapshots[0].storage.options).fs.s3.meta
    members = model.service_model.operation_model("PutObject").input_shape.members
    monkeypatch.delitem(members, "IfNoneMatch")
    s3.reset()
    with pytest.raises(ImportError, match=r"aiobotocore>=2\.14"):
        fst.write(f"{bucket.url}-2", data, storage_options=s3.options)
    assert not [seen for seen in s3.seen if seen.method == "PUT"]
