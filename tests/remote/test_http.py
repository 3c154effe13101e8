"""A store behind a plain web server."""

import gzip
import pickle
import threading

import pytest
from oracles import assert_holds

import featurestore as fst
from featurestore._storage import clients


@pytest.fixture
def site(tmp_path, monkeypatch):
    from werkzeug.exceptions import ServiceUnavailable, Unauthorized
    from werkzeug.serving import make_server
    from werkzeug.utils import send_from_directory
    from werkzeug.wrappers import Request, Response

    @Request.application
    def serve(request):
        server.requests += 1
        if server.requests in server.failing:
            raise ServiceUnavailable
        if request.headers.get("Authorization") != server.authorization:
            raise Unauthorized
        if not server.ranges:
            request.environ.pop("HTTP_RANGE", None)
        # Read whole, or a client that hangs up would leave the file open.
        with send_from_directory(tmp_path, request.path[1:], request.environ) as response:
            body = b"".join(response.response)
        if server.gzips(request):
            whole = (tmp_path / request.path[1:]).read_bytes()
            return Response(gzip.compress(whole), headers={"Content-Encoding": "gzip"})
        return Response(body, response.status, response.headers)

    monkeypatch.setattr(clients, "PAUSES", (0.001,) * 6)
    server = make_server("127.0.0.1", 0, serve, threaded=True)
    server.requests, server.failing, server.ranges, server.authorization = 0, (), True, None
    server.gzips = lambda request: False
    server.url = f"http://127.0.0.1:{server.port}/store.zarr"
    thread = threading.Thread(target=server.serve_forever, args=(0.05,))
    thread.start()
    yield server
    server.shutdown()
    thread.join()
    server.server_close()


def test_it_is_read_through_failures(site, path, data):
    with pytest.raises(FileNotFoundError):
        fst.open(site.url)
    fst.write(path, data)
    site.requests, site.failing = 0, (1, 2, 4, 9, 10, 15)
    assert_holds(fst.open(site.url), data)


def test_a_header_gives_access_and_stays_out_of_a_pickle(site, path, data):
    fst.write(path, data)
    site.authorization = "Bearer dummy-token"
    with pytest.raises(PermissionError, match="Check the credentials"):
        fst.open(site.url)
    options = {"headers": {"Authorization": site.authorization}}
    pickled = pickle.dumps(fst.open(site.url, storage_options=options))
    assert b"dummy-token" not in pickled
    assert_holds(pickle.loads(pickled), data)


def test_a_server_that_ignores_ranges_gives_an_error_and_no_data(site, path, data):
    fst.write(path, data)
    site.ranges = False
    with pytest.raises(OSError, match="ignores range requests") as caught:
        fst.open(site.url)["x"][:]
    assert "attempts" not in str(caught.value)


def test_a_server_that_compresses(site, path, data):
    fst.write(path, data)
    site.gzips = lambda request: "gzip" in request.accept_encodings
    assert_holds(fst.open(site.url), data)
    site.gzips, site.requests = lambda request: True, 0
    with pytest.raises(OSError, match="compresses what it sends"):
        fst.open(site.url)
    assert site.requests <= 4


@pytest.mark.parametrize(
    "error",
    [OSError("Forbidden: b/o\nno access"), type("HttpError", (Exception,), {"code": 401})()],
    ids=["403", "401"],
)
def test_the_refusals_of_gcsfs_are_permission_errors(memory, monkeypatch, error):
    def refuse(*_):
        raise error

    monkeypatch.setattr(clients.Client, "get", refuse)
    with pytest.raises(PermissionError):
        fst.open(memory.url)


def test_names_that_mean_something_in_a_url(site, path, data):
    columns = {name: data["y"] + n for n, name in enumerate(["#3", "a%20b", "a b", "é 5%+&;"])}
    fst.write(path, columns)
    assert_holds(fst.open(site.url), columns)


def test_an_index_is_used_where_the_store_is_served(site, path, rng):
    fst.write(path, {"x": (x := rng.normal(size=(300, 8)))})
    with pytest.raises(ValueError, match="no index"):
        fst.open(site.url)["x"].nearest(x[7], exact=False)
    fst.build_index(path)
    assert fst.open(site.url)["x"].nearest(x[7], exact=False)[0][0] == 7


def test_an_uploaded_store_is_downloaded_with_its_tags(site, path, memory, data, tmp_path):
    fst.write(source := tmp_path / "source.zarr", data)
    fst.tag(source, "first try")
    fst.copy(source, memory.url)
    memory.download(path)
    assert fst.copy(site.url, tmp_path / "copy.zarr").tags == ("first try",)
    assert_holds(fst.open(tmp_path / "copy.zarr", tag="first try"), data)
