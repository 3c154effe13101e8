"""The claim: what every writer of one new store must agree on before any shard is written.

Writers that share a claim turn the same rows into the same bytes. So a shard that is already
there counts as written exactly when it equals the one in hand.
"""

import json
import secrets
from collections.abc import Iterable, Mapping
from dataclasses import dataclass, field, replace
from typing import Any, NamedTuple, Self

from featurestore._format import limits
from featurestore._format.codecs import CODECS, RAW, Codec, FormatError
from featurestore._format.schema import ArraySpec
from featurestore._write.appender import Appender

_VERSION = 1


class Layout(NamedTuple):
    """An array without its rows. The codec is None if too few have come to choose one."""

    id: bytes
    data_type: str
    row_shape: tuple[int, ...]
    chunk_rows: int
    shard_chunks: int
    codec: Codec | None

    @property
    def chunking(self) -> tuple[int, int]:
        return self.chunk_rows, self.shard_chunks


@dataclass(frozen=True)
class Claim:
    author: int
    fingerprint: str | None = None
    arrays: Mapping[str, Layout] = field(default_factory=dict)

    @classmethod
    def new(cls, fingerprint: str | None = None) -> Self:
        return cls(secrets.randbits(64), fingerprint)

    def covering(self, appenders: Iterable[Appender]) -> Self:
        """Return the claim with these arrays added, as they are now."""
        arrays = dict(self.arrays)
        for appender in appenders:
            spec = appender.spec
            codec = None if appender.compression else RAW.compressed_as(spec.codec)
            shape = spec.data_type, spec.row_shape, spec.chunk_rows, spec.shard_chunks
            arrays[spec.name] = Layout(spec.id, *shape, codec)
        return replace(self, arrays=arrays)

    def applied_to(self, spec: ArraySpec) -> ArraySpec:
        """Return a new array as claimed. One that does not fit keeps its id, to be refused."""
        layout = self.arrays.get(spec.name)
        if (
            layout is None
            or (layout.data_type, layout.row_shape) != (spec.data_type, spec.row_shape)
            or layout.chunk_rows * spec.row_bytes > limits.MAX_CHUNK_BYTES
        ):
            return spec
        codec = spec.codec.compressed_as(layout.codec or spec.codec)
        return replace(spec, **layout._replace(codec=codec)._asdict())

    def fixes_codec(self, spec: ArraySpec) -> bool:
        layout = self.arrays.get(spec.name)
        return layout is not None and layout.id == spec.id and layout.codec is not None

    def encode(self) -> bytes:
        arrays = {
            name: layout._asdict()
            | {"id": layout.id.hex(), "codec": layout.codec and str(layout.codec)}
            for name, layout in self.arrays.items()
        }
        document = {
            "version": _VERSION,
            "author": f"{self.author:016x}",
            "fingerprint": self.fingerprint,
            "arrays": arrays,
        }
        return json.dumps(document, indent=1).encode()

    @classmethod
    def parse(cls, document: Any) -> Self:
        codecs = {str(codec): codec for codec in CODECS}
        try:
            arrays = {
                name: Layout(
                    bytes.fromhex(array["id"]),
                    array["data_type"],
                    tuple(array["row_shape"]),
                    int(array["chunk_rows"]),
                    int(array["shard_chunks"]),
                    None if array["codec"] is None else codecs[array["codec"]],
                )
                for name, array in document["arrays"].items()
            }
            claim = cls(int(document["author"], 16), document["fingerprint"], arrays)
            if document["version"] != _VERSION or not 0 <= claim.author < 2**64:
                raise ValueError("unknown version or author")
            if not all(len(a.id) == 16 and a.chunk_rows > 0 for a in arrays.values()):
                raise ValueError("impossible layout")
            if not all(0 < a.shard_chunks <= limits.MAX_SHARD_CHUNKS for a in arrays.values()):
                raise ValueError("impossible layout")
        except (LookupError, TypeError, ValueError, AttributeError) as error:
            raise FormatError("its claim is damaged") from error
        return claim
