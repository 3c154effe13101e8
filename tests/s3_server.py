"""moto's S3 server on loopback, behind a layer that counts, delays and breaks requests.

With `TEST_S3_PORT`, the layer is in front of another server on loopback, which knows `SECRET`.
"""

import contextlib
import hashlib
import hmac
import http.client
import logging
import os
import re
import secrets
import socket
import threading
import time
from dataclasses import dataclass
from urllib.parse import unquote

SECRET = "dummy-secret-for-tests"


@dataclass
class Seen:
    method: str
    # Without the bucket.
    key: str
    range: str | None
    conditional: bool
    access_key: str
    size: int = 0

    @property
    def is_data(self):
        return "/c/" in self.key


class S3Server:
    """`fault` may name, for each request, one of the failures in `_answer`.

    `accounts` maps access keys to secrets. If it is set, a request must be signed by one of them.
    """

    def __init__(self):
        from moto.server import create_backend_app
        from werkzeug.serving import make_server

        logging.getLogger("werkzeug").setLevel(logging.ERROR)
        self._app = create_backend_app("s3")
        if port := os.environ.get("TEST_S3_PORT"):
            self._app = _forwarding_to(int(port))
        self._lock, self._storing = threading.Lock(), threading.Lock()
        self.reset()
        self._server = make_server("127.0.0.1", 0, self._serve, threaded=True)
        self._thread = threading.Thread(target=self._server.serve_forever, args=(0.05,))
        self._thread.start()
        self.options = {
            "endpoint_url": f"http://127.0.0.1:{self._server.port}",
            "key": "dummy-key-for-tests",
            "secret": SECRET,
            "client_kwargs": {"region_name": "us-east-1"},
        }

    def reset(self):
        self.delay, self.fault, self.accounts = 0.0, lambda seen: None, None
        self.seen, self.most_at_once, self._at_once = [], 0, 0

    def close(self):
        self._server.shutdown()
        self._thread.join()
        self._server.server_close()

    @property
    def fs(self):
        """A client that is independent of the product's."""
        import s3fs

        return s3fs.S3FileSystem(use_listings_cache=False, **self.options)

    def new_bucket(self):
        name = f"bucket-{secrets.token_hex(4)}"
        self.fs.call_s3("create_bucket", Bucket=name)
        return f"s3://{name}"

    def _serve(self, environ, start_response):
        key = unquote(environ["PATH_INFO"]).lstrip("/").partition("/")[2]
        conditional = environ.get("HTTP_IF_NONE_MATCH") == "*"
        signer = environ.get("HTTP_AUTHORIZATION", "").partition("=")[2].partition("/")[0]
        seen = Seen(environ["REQUEST_METHOD"], key, environ.get("HTTP_RANGE"), conditional, signer)
        with self._lock:
            self.seen.append(seen)
            self._at_once += 1
            self.most_at_once = max(self.most_at_once, self._at_once)
            is_allowed = self.accounts is None or _is_signed(environ, self.accounts)
            fault = self.fault(seen) if is_allowed else 403
        try:
            time.sleep(self.delay)
            return self._answer(environ, start_response, seen, fault)
        finally:
            with self._lock:
                self._at_once -= 1

    def _answer(self, environ, start_response, seen, fault):
        from werkzeug.wrappers import Request, Response

        if fault in (403, 500, 503):
            Request(environ).get_data()
            code = {403: "AccessDenied", 500: "InternalError", 503: "ServiceUnavailable"}[fault]
            # As a careless server might, it repeats what it was sent.
            message = f"No luck for {self.options['key']} with {SECRET}"
            body = f"<Error><Code>{code}</Code><Message>{message}</Message></Error>"
            return Response(body, fault)(environ, start_response)
        if fault == "drop":
            return _hang_up(environ, start_response)
        if fault == "ignore condition":
            environ.pop("HTTP_IF_NONE_MATCH", None)
        if fault == "ignore range":
            environ.pop("HTTP_RANGE", None)
        if fault == "other range":
            first, last = map(int, seen.range.removeprefix("bytes=").split("-"))
            environ["HTTP_RANGE"] = f"bytes={first + 1}-{last + 1}"
        # S3's conditional puts are atomic, and moto's are not.
        with self._storing if seen.method == "PUT" else contextlib.nullcontext():
            response = Response.from_app(self._app, environ, buffered=True)
        body = response.get_data()
        seen.size = len(body)
        if fault == "lose answer":
            return _hang_up(environ, start_response)
        if fault == "short":
            response.set_data(body[: len(body) // 2])
        if fault == "flip":
            response.set_data(bytes([body[0] ^ 1]) + body[1:])
        if fault == "cut":
            start_response(response.status, response.headers.to_wsgi_list())(body[: len(body) // 2])
            environ["werkzeug.socket"].shutdown(socket.SHUT_RDWR)
            return []
        return response(environ, start_response)


def _forwarding_to(port):
    from werkzeug.wrappers import Request, Response

    @Request.application
    def forward(request):
        headers = {name: value for name, value in request.headers if name != "Expect"}
        with contextlib.closing(http.client.HTTPConnection("127.0.0.1", port)) as server:
            server.request(request.method, request.environ["RAW_URI"], request.get_data(), headers)
            answer = server.getresponse()
            response = Response(answer.read(), answer.status)
        ours = ("Connection", "Date", "Server", "Transfer-Encoding")
        response.headers.update([pair for pair in answer.getheaders() if pair[0] not in ours])
        return response

    return forward


def _is_signed(environ, accounts):
    """Check AWS Signature Version 4."""
    from werkzeug.datastructures import EnvironHeaders

    headers = EnvironHeaders(environ)
    pattern = r"Credential=([^/]+)/(\S+), SignedHeaders=(\S+), Signature=(\w+)"
    if not (match := re.search(pattern, headers.get("Authorization", ""))):
        return False
    access_key, scope, names, signature = match.groups()
    path, _, query = environ["RAW_URI"].partition("?")
    request = [
        environ["REQUEST_METHOD"],
        path,
        "&".join(sorted(query.split("&"))),
        "".join(f"{name}:{headers.get(name)}\n" for name in names.split(";")),
        names,
        headers["X-Amz-Content-SHA256"],
    ]
    digest = hashlib.sha256("\n".join(request).encode()).hexdigest()
    text = f"AWS4-HMAC-SHA256\n{headers['X-Amz-Date']}\n{scope}\n{digest}"
    key = f"AWS4{accounts.get(access_key)}".encode()
    for part in (*scope.split("/"), text):
        key = hmac.digest(key, part.encode(), "sha256")
    return key.hex() == signature


def _hang_up(environ, start_response):
    environ["werkzeug.socket"].shutdown(socket.SHUT_RDWR)
    start_response("500 Gone", [])
    return []
