"""`hf://` through the real client, against a server on loopback that answers as the Hub does."""

import collections
import json
import pickle
import re
import threading

import numpy as np
import pytest
from oracles import assert_holds

import featurestore as fst
from featurestore._format import schema
from featurestore._read import remote
from featurestore._storage import clients

URL, COMMIT, TOKEN = "hf://datasets/lab/features/store.zarr", "c0ffee" + "0" * 34, "dummy-token"


@pytest.fixture
def hub(tmp_path, monkeypatch):
    from werkzeug.serving import make_server
    from werkzeug.wrappers import Request, Response

    def api(request):
        folder = re.fullmatch(r".*/tree/[^/]+/?(.*)", request.path)
        if folder is None:
            return Response(json.dumps({"id": "lab/features", "sha": COMMIT}))
        if not (tmp_path / folder[1]).is_dir():
            return Response("", 404, {"X-Error-Code": "EntryNotFound"})
        pattern = "**/*" if request.args.get("recursive", "").lower() == "true" else "*"
        entries = [
            {
                "type": "file" if entry.is_file() else "directory",
                "path": str(entry.relative_to(tmp_path)),
                "size": entry.stat().st_size,
                "oid": "0",
            }
            for entry in (tmp_path / folder[1]).glob(pattern)
        ]
        return Response(json.dumps(entries))

    @Request.application
    def serve(request):
        kind = request.path.split("/")[1]
        with lock:
            server.counts[kind] += 1
            status = server.failing.pop() if server.failing and kind == "datasets" else None
        if status:
            return Response("", status, {"RateLimit": '"resolvers";r=0;t=0'})
        if kind == "cdn":
            data = (tmp_path / request.path.removeprefix("/cdn/")).read_bytes()
            start, stop = request.range.range_for_length(len(data))
            with lock:
                server.counts["bytes"] += stop - start
            return Response(data[start:stop], 206)
        if request.headers.get("Authorization") != f"Bearer {server.token}":
            return Response("", 401, {"X-Error-Code": "RepoNotFound"})
        if kind == "api":
            return api(request)
        key = request.path.split("/", 6)[6]
        if not (tmp_path / key).is_file():
            return Response("", 404, {"X-Error-Code": "EntryNotFound", "X-Repo-Commit": COMMIT})
        # Large files are on another host, to which the Hub redirects.
        headers = {"X-Repo-Commit": COMMIT, "X-Linked-Etag": '"0"'}
        headers["X-Linked-Size"] = (tmp_path / key).stat().st_size
        return Response(
            "", 302, headers | {"Location": f"http://localhost:{server.port}/cdn/{key}"}
        )

    # Otherwise the client asks the real Hub for a list of programs, to name them in its headers.
    monkeypatch.setattr("huggingface_hub.constants.HF_HUB_DISABLE_TELEMETRY", True)
    monkeypatch.setattr(clients, "PAUSES", (0.001,) * 4)
    monkeypatch.setenv("no_proxy", "127.0.0.1,localhost")
    remote.forget()
    server, lock = make_server("127.0.0.1", 0, serve, threaded=True), threading.Lock()
    server.counts, server.failing, server.token = collections.Counter(), [], TOKEN
    server.options = {"endpoint": f"http://127.0.0.1:{server.port}", "token": TOKEN}
    thread = threading.Thread(target=server.serve_forever, args=(0.05,))
    thread.start()
    yield server
    server.shutdown()
    thread.join()
    server.server_close()


def test_an_epoch_fetches_each_byte_once_and_spares_the_api(hub, path, rng, monkeypatch):
    monkeypatch.setattr(schema, "SHARD_BYTES", 8 << 20)
    x = rng.random((8192, 1024), "f4")
    fst.write(path, {"x": x, "y": np.arange(len(x))})
    store, seen = fst.open(URL, storage_options=hub.options), []
    for batch in store.batches(256, shuffle=True, memory="48MB"):
        np.testing.assert_array_equal(batch["x"], x[batch["y"]])
        seen += batch["y"].tolist()
    assert sorted(seen) == list(range(len(x))) != seen
    stored = sum(file.stat().st_size for file in path.rglob("*") if file.is_file())
    assert 0.95 * stored < hub.counts["bytes"] < 1.05 * stored
    assert hub.counts["api"] == 1


def test_it_is_read_through_failures_and_the_rate_limit(hub, path, data):
    fst.write(path, data)
    store = fst.open(URL, storage_options=hub.options)
    hub.failing += [503, 429]
    assert_holds(store, data)
    assert not hub.failing


def test_a_denial_a_missing_store_and_a_missing_shard_are_told_apart(hub, path, data):
    with pytest.raises(FileNotFoundError, match="no feature store"):
        fst.open(URL, storage_options=hub.options)
    fst.write(path, data)
    with pytest.raises(PermissionError):
        fst.open(URL, storage_options=hub.options | {"token": False})
    store = fst.open(URL, storage_options=hub.options)
    assert TOKEN.encode() not in pickle.dumps(store)
    (path / "y/c/0").rename(path.parent / "aside")
    with pytest.raises(fst.CorruptStoreError, match="missing"):
        store["y"][:]
    (path.parent / "aside").rename(path / "y/c/0")


def test_a_revision_a_glob_and_a_download_with_tags(hub, path, data, tmp_path):
    fst.write(path, data)
    fst.tag(path, "v1")
    assert_holds(
        fst.open(URL.replace("features", "features@v2"), storage_options=hub.options), data
    )
    assert_holds(fst.open(URL.replace("store.", "*."), storage_options=hub.options), data)
    assert fst.copy(URL, tmp_path / "copy", storage_options=hub.options).tags == ("v1",)
    assert_holds(fst.open(tmp_path / "copy", tag="v1"), data)


def test_a_repository_opens_once_access_is_granted(hub, path, data):
    fst.write(path, data)
    hub.token = "another"
    with pytest.raises(PermissionError):
        fst.open(URL, storage_options=hub.options)
    hub.token = TOKEN
    assert_holds(fst.open(URL, storage_options=hub.options), data)


def test_writing_is_refused_with_the_way_to_publish(hub, data):
    with pytest.raises(OSError, match="hf upload"):
        fst.write(URL, data, storage_options=hub.options)
