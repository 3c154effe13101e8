import os
from dataclasses import dataclass
from pathlib import Path

import numpy as np
import pytest
from s3_server import S3Server

import featurestore as fst
from featurestore._read import remote
from featurestore._storage import clients


@pytest.fixture(scope="package", autouse=True)
def no_other_credentials():
    """Nothing of the machine's own AWS setup is read, and nothing is asked of its network."""
    with pytest.MonkeyPatch.context() as patch:
        for name in [name for name in os.environ if name.startswith(("AWS_", "FSSPEC_"))]:
            patch.delenv(name)
        patch.setenv("AWS_EC2_METADATA_DISABLED", "true")
        patch.setenv("AWS_CONFIG_FILE", os.devnull)
        patch.setenv("AWS_SHARED_CREDENTIALS_FILE", os.devnull)
        patch.setenv("no_proxy", "127.0.0.1")
        yield


@pytest.fixture(scope="package")
def server(no_other_credentials):
    server = S3Server()
    yield server
    server.close()


@pytest.fixture
def s3(server, monkeypatch):
    monkeypatch.setattr(clients, "PAUSES", (0.001,) * 4)
    server.reset()
    remote.forget()
    return server


@dataclass
class Place:
    """Where a store may be written, with a client of its own to look at and damage the keys."""

    url: str
    options: dict | None
    fs: object

    def write(self, data, **options):
        return fst.write(self.url, data, storage_options=self.options, **options)

    def open(self, **options):
        return fst.open(self.url, storage_options=self.options, **options)

    def listing(self):
        root = self.fs._strip_protocol(self.url)
        return sorted(name[len(root) + 1 :] for name in self.fs.find(self.url))

    def get(self, key):
        return self.fs.cat_file(f"{self.url}/{key}")

    def set(self, key, data):
        self.fs.pipe_file(f"{self.url}/{key}", data)

    def delete(self, *keys):
        for key in keys or self.listing():
            self.fs.rm_file(f"{self.url}/{key}")

    def upload(self, folder):
        for file in Path(folder).rglob("*"):
            if file.is_file():
                self.set(file.relative_to(folder).as_posix(), file.read_bytes())

    def download(self, folder):
        for key in self.listing():
            Path(folder, key).parent.mkdir(parents=True, exist_ok=True)
            Path(folder, key).write_bytes(self.get(key))
        return folder


@pytest.fixture
def bucket(s3):
    place = Place(f"{s3.new_bucket()}/data/store.zarr", s3.options, s3.fs)
    s3.reset()
    return place


@pytest.fixture
def disk(path):
    import fsspec

    return Place(str(path), None, fsspec.filesystem("file", auto_mkdir=True))


@pytest.fixture
def memory(tmp_path):
    """It stands for every fsspec file system but S3."""
    import fsspec

    place = Place(f"memory://{tmp_path.name}/store.zarr", None, fsspec.filesystem("memory"))
    yield place
    place.delete()


@pytest.fixture(params=["disk", "bucket", "memory"])
def place(request):
    return request.getfixturevalue(request.param)


@pytest.fixture
def data(rng):
    """Rows of 256 bytes. With `small_shards` and a `chunk_size` of 256, four fill a shard."""
    return {"x": rng.normal(size=(22, 64)).astype("float32"), "y": np.arange(22)}
