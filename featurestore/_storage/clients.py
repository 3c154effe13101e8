"""Requests to an object store through fsspec: a client for each process and host, and retries.

Messages are built here from what a client reports, less anything that could be a credential.
"""

import contextlib
import hashlib
import itertools
import os
import random
import re
import sys
import threading
import time
from collections.abc import Callable, Iterator, Mapping
from typing import Any, NamedTuple, TypeVar

from featurestore._base.optional import is_instance, require
from featurestore._errors import (
    ArgumentError,
    MissingDependencyError,
    StorageError,
    StoragePermissionError,
)
from featurestore._storage.credentials import StorageOptions
from featurestore._storage.globbing import is_glob

T = TypeVar("T")

# Exponential backoff: the longest pause before each retry, in seconds.
PAUSES = (0.05, 0.1, 0.2, 0.4, 0.8, 1.6, 3.2, 6.4, 6.4)

# 409 is S3's answer to two conditional puts at once.
_TRANSIENT_STATUSES = (408, 409, 429, 500, 502, 503, 504)
_TRANSIENT_ERRORS = (
    ("builtins", "ConnectionError"),
    ("builtins", "TimeoutError"),
    ("aiohttp", "ClientConnectionError"),
    ("aiohttp", "ClientPayloadError"),
    ("botocore.exceptions", "ConnectionError"),
    ("botocore.exceptions", "FlexibleChecksumError"),
    ("botocore.exceptions", "HTTPClientError"),
    ("botocore.exceptions", "IncompleteReadError"),
    ("botocore.parsers", "ResponseParserError"),
    ("httpx", "TransportError"),
    ("httpx2", "TransportError"),
)
_S3_PROTOCOLS = ("s3", "s3a")
# botocore reads these once, so a change needs a new client.
_AWS_VARIABLES = (
    *("AWS_ACCESS_KEY_ID", "AWS_SECRET_ACCESS_KEY", "AWS_SESSION_TOKEN", "AWS_DEFAULT_REGION"),
    *("AWS_PROFILE", "AWS_DEFAULT_PROFILE", "AWS_ENDPOINT_URL", "AWS_ENDPOINT_URL_S3"),
)
# The keys of fsspec's `info` that identify an object's version, in one file system or another.
_VERSION_FIELDS = ("etag", "generation", "last-modified", "last_modified", "mtime", "created")


class ShortReadError(ConnectionError):
    """An answer does not hold the bytes that were asked for."""


class Part(NamedTuple):
    """Some bytes of an object, with the size and version of the object that they came from."""

    data: bytes
    size: int
    version: str


class Client:
    """Any fsspec file system. Each method makes one attempt; `call` adds the retries."""

    def __init__(self, filesystem: Any) -> None:
        self.fs = filesystem

    def get(self, url: str, offset: int, length: int, version: str | None) -> Part:
        """Return a range, cut at the object's ends. A negative offset counts from the end.

        `version` is the one that an earlier read found. The data counts only if it is still that.
        """
        if version is None:
            size, version = self._describe(url)
        else:
            size = int(version.partition(" ")[0])
        start, stop = _clip(offset, length, size)
        data = self.fs.cat_file(url, start=start, end=stop) if start < stop else b""
        # fsspec does not tell which version a read saw. One that holds before and after it does.
        if (after := self._describe(url))[1] != version:
            return Part(b"", *after)
        return _ranged(data, stop - start, size, version)

    def _describe(self, url: str) -> tuple[int, str]:
        self.fs.invalidate_cache(url)
        info = {name.lower(): value for name, value in self.fs.info(url).items()}
        if info["type"] == "directory":
            raise FileNotFoundError(url)
        if info["size"] is None:
            raise OSError("the server gives no size, as it may if it compresses what it sends")
        return int(info["size"]), f"{info['size']} {[info.get(name) for name in _VERSION_FIELDS]}"

    def put_new(self, url: str, file: str) -> None:
        """Upload a file. Raise FileExistsError if the key is taken."""
        self.fs.put_file(file, url, mode="create")

    def ignores_conditions(self, url: str, file: str) -> bool:
        """Whether the server is found to replace a key that already holds this file."""
        return False

    def duplicate(self, original: str, url: str) -> bool:
        """Have the server copy an object. Return False if it cannot."""
        try:
            self.fs.cp_file(original, url)
        except NotImplementedError:
            return False
        return True

    def has_digest(self, url: str, file: str) -> bool:
        """Whether the object is known to equal a file, without a download."""
        return False

    def folders(self, pattern: str) -> list[str]:
        """Return the URLs of the prefixes that a glob matches."""
        self.fs.invalidate_cache()
        # Names lack parts of a URL, such as Azure's account, so only what matched is taken of them.
        parts = pattern.split("/")
        fixed = list(itertools.takewhile(lambda part: not is_glob(part), parts))
        skip = self.fs._strip_protocol(pattern).strip("/").count("/") + 1 - len(parts) + len(fixed)
        return [
            "/".join([*fixed, *name.strip("/").split("/")[skip:]])
            for name, info in self.fs.glob(pattern, detail=True).items()
            if info["type"] == "directory"
        ]

    def sizes(self, url: str, *, deep: bool) -> dict[str, int]:
        """Return the size of each key under a prefix; or else of each name at its top."""
        self.fs.invalidate_cache()
        try:
            infos = self.fs.find(url, detail=True).values() if deep else self.fs.ls(url, True)
        except FileNotFoundError:
            return {}
        root = self.fs._strip_protocol(url).strip("/")
        sizes = {info["name"].lstrip("/")[len(root) :]: info["size"] or 0 for info in infos}
        # Consoles put an empty object whose key ends in a slash to show a folder.
        return {
            name.strip("/"): size
            for name, size in sizes.items()
            if size or (name.strip("/") and not (deep and name.endswith("/")))
        }


class S3Client(Client):
    """S3 names the version and the range in every answer, so a read takes one request."""

    def get(self, url: str, offset: int, length: int, version: str | None) -> Part:
        from fsspec.asyn import sync

        wanted = f"bytes={offset}" if offset < 0 else f"bytes={offset}-{offset + length - 1}"
        try:
            answer = self._request("get_object", url, Range=wanted)
        except OSError as error:
            if _status(error) != 416:
                raise
            # The object is empty, or ends before the range starts.
            head = self._request("head_object", url)
            return Part(b"", head["ContentLength"], head["ETag"])
        data = sync(self.fs.loop, _drain, answer["Body"])
        given = re.fullmatch(r"bytes (\d+)-\d+/(\d+)", answer.get("ContentRange", ""))
        first, size = map(int, given.groups()) if given else (0, answer["ContentLength"])
        start, stop = _clip(offset, length, size)
        if first != start:
            raise ShortReadError(f"the answer starts at byte {first:,}, not at {start:,}")
        return Part(_exactly(data, stop - start), size, answer["ETag"])

    def put_new(self, url: str, file: str) -> None:
        # s3fs drops an argument that botocore does not know, and two writers could claim one key.
        model = self.fs.s3.meta.service_model.operation_model("PutObject")
        if "IfNoneMatch" not in model.input_shape.members:
            raise MissingDependencyError(
                "Writing to S3 needs conditional puts, which this old aiobotocore cannot send. "
                "Upgrade it with: pip install 'aiobotocore>=2.14'"
            )
        # s3fs's own upload would read the whole file into memory.
        with open(file, "rb") as body:
            try:
                self._request("put_object", url, Body=body, IfNoneMatch="*")
            except OSError as error:
                if _status(error) == 412:
                    raise FileExistsError(url) from None
                raise

    def ignores_conditions(self, url: str, file: str) -> bool:
        with contextlib.suppress(FileExistsError):
            # Twice, as another writer that has finished may just have deleted the key.
            self.put_new(url, file)
            self.put_new(url, file)
            return True
        return False

    def duplicate(self, original: str, url: str) -> bool:
        bucket, key, _ = self.fs.split_path(original)
        self._request("copy_object", url, CopySource={"Bucket": bucket, "Key": key})
        return True

    def has_digest(self, url: str, file: str) -> bool:
        tag: str = self._request("head_object", url)["ETag"]
        with open(file, "rb") as body:
            digest = hashlib.file_digest(body, lambda: hashlib.md5(usedforsecurity=False))
        return tag.strip('"') == digest.hexdigest()

    def sizes(self, url: str, *, deep: bool) -> dict[str, int]:
        sizes = super().sizes(url, deep=deep)
        if deep or not sizes or "zarr.json" in sizes or all(sizes.values()):
            return sizes
        # SeaweedFS goes on listing a folder whose keys have all been deleted.
        bucket, key, _ = self.fs.split_path(url)
        where = {"Bucket": bucket, "Prefix": (prefix := f"{key}/".lstrip("/")), **self.fs.req_kw}
        page = self.fs.call_s3("list_objects_v2", MaxKeys=100, **where)
        held = {o["Key"][len(prefix) :].partition("/")[0] for o in page.get("Contents", ())}
        return {n: size for n, size in sizes.items() if page["IsTruncated"] or n in {"", *held}}

    def _request(self, method: str, url: str, **arguments: Any) -> Any:
        bucket, key, _ = self.fs.split_path(url)
        return self.fs.call_s3(method, Bucket=bucket, Key=key, **self.fs.req_kw, **arguments)


class HubClient(Client):
    """A repository on the Hugging Face Hub, whose API allows few calls.

    Its fsspec file system calls the API for each file, and reads ahead. Download URLs do neither,
    and one that names a commit always gives the same bytes.
    """

    def get(self, url: str, offset: int, length: int, version: str | None) -> Part:
        hub = require("huggingface_hub", "Using hf://")
        try:
            path, token = self.fs.resolve_path(url), self.fs.token
        except FileNotFoundError:
            # It would remember the refusal, also after an upload or a login.
            self.fs.invalidate_cache()
            raise
        repository = {"repo_type": path.repo_type, "endpoint": self.fs.endpoint}

        def at(revision: str) -> Any:
            return hub.hf_hub_url(path.repo_id, path.path_in_repo, revision=revision, **repository)

        try:
            if version is None:
                found = hub.get_hf_file_metadata(
                    at(path.revision), token=token, retry_on_errors=True
                )
                if found.size is None or found.commit_hash is None:
                    raise OSError("the server does not name the file's size and commit")
                version = f"{found.size} {found.commit_hash}"
            size, commit = int(version.split()[0]), version.split()[1]
            start, stop = _clip(offset, length, size)
            if start == stop:
                return Part(b"", size, version)
            headers = {"Range": f"bytes={start}-{stop - 1}", "Accept-Encoding": "identity"}
            # The client waits for as long as the Hub's rate limit asks. Other retries are ours.
            answer = hub.utils.http_backoff(
                "GET",
                at(commit),
                headers=hub.utils.build_hf_headers(token=token, headers=headers),
                timeout=hub.constants.HF_HUB_DOWNLOAD_TIMEOUT,
                retry_on_exceptions=(),
                retry_on_status_codes=429,
            )
            hub.utils.hf_raise_for_status(answer)
        except hub.errors.HfHubHTTPError as error:
            if _status(error) == 404:
                raise FileNotFoundError(url) from error
            raise
        return _ranged(answer.content, stop - start, size, version)

    def put_new(self, url: str, file: str) -> None:
        raise OSError(
            "the Hub would make a commit of each file, and cannot keep two writers apart. Write "
            "the store to a disk, and publish its folder with `hf upload`"
        )


async def _drain(body: Any) -> bytes:
    try:
        data: bytes = await body.read()
        return data
    finally:
        body.close()


def _clip(offset: int, length: int, size: int) -> tuple[int, int]:
    start = max(size + offset, 0) if offset < 0 else min(offset, size)
    return start, min(start + length, size)


def _ranged(data: bytes, length: int, size: int, version: str) -> Part:
    if len(data) == size > length:
        raise OSError("the server ignores range requests, which reading a store needs")
    return Part(_exactly(data, length), size, version)


def _exactly(data: bytes, length: int) -> bytes:
    if len(data) != length:
        raise ShortReadError(f"the answer holds {len(data):,} bytes in place of {length:,}")
    return data


def call(options: StorageOptions, action: str, attempt: Callable[[Client], T]) -> T:
    """Make a request, and again while its failure is transient.

    FileNotFoundError and FileExistsError are answers and come through. Other errors are ours.
    """
    client, pauses = client_for(options), iter(PAUSES)
    # Keys from a credentials file may have been renewed since the client read them.
    may_reconnect = isinstance(client, S3Client) and options.resolve()[0] is None
    while True:
        try:
            return attempt(client)
        except MissingDependencyError:
            raise
        except Exception as error:
            transient, denied = _is_transient(error), _is_denied(error)
            if denied and may_reconnect:
                client, may_reconnect = client_for(options, stale=client), False
                continue
            if not (transient or denied) and isinstance(error, FileNotFoundError | FileExistsError):
                raise
            if not transient or (pause := next(pauses, None)) is None:
                raise _explained(error, options, action) from None
        # Jitter, and not from the global generator, which users seed.
        time.sleep(pause * random.SystemRandom().uniform(0.5, 1))


def _explained(error: Exception, options: StorageOptions, action: str) -> StorageError:
    kind, advice = StorageError, options.advice or "Check the URL and storage_options."
    if _is_transient(error):
        action += f" in {len(PAUSES) + 1} attempts"
        advice = "Check the network and the endpoint in storage_options, and try again."
    elif _is_denied(error):
        kind = StoragePermissionError
        advice = options.advice or (
            "Check the credentials in storage_options or the environment. Without the permission "
            "to list a bucket, a missing key is denied too."
        )
    return kind(f"{options.location}: could not {action}: {_scrubbed(error, options)}. {advice}")


def _scrubbed(error: Exception, options: StorageOptions) -> str:
    text = str(error)
    for secret in sorted(options.secrets(), key=len, reverse=True):
        text = re.sub(rf"(?<!\w){re.escape(secret)}(?!\w)", "***", text)
    text = re.sub(r"(?<=://)[^/\s]*@|\?\S+", "", text)
    return f"{type(error).__name__}: {text}".rstrip(".: ")


def client_for(options: StorageOptions, stale: Client | None = None) -> Client:
    """Return this process's client for a host or bucket. If that is `stale`, make a new one."""
    (ticket, keywords), process = options.resolve(), os.getpid()
    # With sftp:// or abfs://, say, a client is bound to a host, and ignores the one in a URL.
    protocol, _, host = options.location.split("/")[:3]
    key = process, protocol, host, ticket or options.public, *map(os.environ.get, _AWS_VARIABLES)
    with _locks.setdefault(process, threading.Lock()):
        if _clients.get(key, stale) is stale:
            try:
                _clients[key] = _connect(protocol.removesuffix(":"), keywords, options.location)
            except MissingDependencyError:
                raise
            except Exception as error:
                advice = options.advice or "Check the URL's protocol and storage_options."
                raise ArgumentError(
                    f"{options.location}: cannot connect: {_scrubbed(error, options)}. {advice}"
                ) from None
        return _clients[key]


# By process id. A forked child keeps its parent's clients without using them: collecting one would
# close connections that the parent still has.
_clients: dict[tuple[object, ...], Client] = {}
_locks: dict[int, threading.Lock] = {}


def _forget_event_loop() -> None:
    """An older fsspec has a forked child wait for its parent's loop, whose thread is gone."""
    if (asyn := sys.modules.get("fsspec.asyn")) is not None:
        asyn.reset_lock()


if hasattr(os, "register_at_fork"):
    os.register_at_fork(after_in_child=_forget_event_loop)


def _connect(protocol: str, options: Mapping[str, Any], location: str) -> Client:
    import fsspec

    options = {**options, "skip_instance_cache": True}
    if protocol not in _S3_PROTOCOLS:
        if protocol in ("http", "https"):
            require("aiohttp", f"Using {location}")
            # A range of a compressed answer is not a range of the file.
            options["headers"] = {"Accept-Encoding": "identity", **options.get("headers", {})}
        try:
            kind = fsspec.get_filesystem_class(protocol)
        except ImportError as error:
            raise MissingDependencyError(f"{location}: {error}") from error
        is_repository = protocol == "hf" and not location.startswith("hf://buckets/")
        filesystem = kind(**kind._get_kwargs_from_urls(location) | options)
        return HubClient(filesystem) if is_repository else Client(filesystem)
    s3fs = require("s3fs", f"Using {location}")
    # s3fs and botocore each retry some failures. Under our own retries the waits would multiply.
    config = {"retries": {"total_max_attempts": 1}, "max_pool_connections": 64}
    given = fsspec.config.conf.get("s3", {}) | options
    options["config_kwargs"] = config | dict(given.get("config_kwargs") or {})
    filesystem = s3fs.S3FileSystem(**options)
    filesystem.retries = 1
    filesystem.connect()
    return S3Client(filesystem)


def _causes(error: BaseException | None) -> Iterator[BaseException]:
    while error is not None:
        yield error
        error = error.__cause__


def _status(error: BaseException) -> int | None:
    """Return the HTTP status behind an error, wherever its library keeps it."""
    for cause in _causes(error):
        with contextlib.suppress(AttributeError, LookupError, TypeError):
            return int(vars(cause)["response"]["ResponseMetadata"]["HTTPStatusCode"])
        holders = cause, getattr(cause, "response", None)
        for holder, name in itertools.product(holders, ("status", "status_code")):
            if isinstance(status := getattr(holder, name, None), int):
                return status
    return None


def _is_denied(error: Exception) -> bool:
    # fsspec's HTTP file system raises FileNotFoundError for any status. gcsfs raises a bare OSError
    # for 403, and an error of its own for 401.
    return (
        isinstance(error, PermissionError)
        or (type(error) is OSError and str(error).startswith("Forbidden: "))
        or (type(error).__name__ == "HttpError" and getattr(error, "code", None) == 401)
        or _status(error) in (401, 403)
        or is_instance(error, "botocore.exceptions", "NoCredentialsError")
    )


def _is_transient(error: Exception) -> bool:
    if (status := _status(error)) is not None:
        # S3 reports an upload that stalled as a bad request.
        stalled = status == 400 and "RequestTimeout" in str(error.__cause__)
        return status in _TRANSIENT_STATUSES or stalled
    return any(is_instance(cause, *kind) for cause in _causes(error) for kind in _TRANSIENT_ERRORS)
