"""The options that every writing call takes."""

from collections.abc import Iterable, Mapping
from dataclasses import dataclass, field
from typing import Any, Literal, Self, TypeAlias

from featurestore._base.arguments import (
    DEFAULT_MEMORY,
    Size,
    format_size,
    listing,
    names_of,
    parse_size,
)
from featurestore._errors import ArgumentError, ArgumentTypeError
from featurestore._format import limits
from featurestore._format.codecs import COMPRESSIONS
from featurestore._format.metadata import check_attrs
from featurestore._format.precision import KeepBits, Precision, check_precision

Mode: TypeAlias = Literal["x", "a", "w"]
CompressionOption: TypeAlias = str | Mapping[str, str]
PrecisionOption: TypeAlias = Mapping[str, str | KeepBits | None] | None


@dataclass(frozen=True)
class WriteOptions:
    mode: Mode
    compression: CompressionOption
    precision: Mapping[str, Precision]
    chunk_size: int
    # Whether the user left `chunk_size` to us.
    is_default_chunk_size: bool
    ragged: frozenset[str]
    attrs: dict[str, Any]
    memory: int
    lock: bool
    storage_options: Mapping[str, Any] | None = field(repr=False)
    progress: bool

    @classmethod
    def check(
        cls,
        *,
        mode: Mode = "x",
        compression: CompressionOption = "auto",
        precision: PrecisionOption = None,
        chunk_size: Size | None = None,
        ragged: str | Iterable[str] | None = None,
        attrs: Mapping[str, Any] | None = None,
        memory: Size = DEFAULT_MEMORY,
        lock: bool = True,
        storage_options: Mapping[str, Any] | None = None,
        progress: bool = True,
    ) -> Self:
        """Check options as users give them. `fst.write` explains them."""
        if mode not in ("x", "a", "w"):
            raise ArgumentError(
                f"mode must be 'x' (create), 'a' (append or create) or 'w' (replace), not {mode!r}."
            )
        for value in compression.values() if isinstance(compression, Mapping) else [compression]:
            if value not in COMPRESSIONS:
                raise ArgumentError(
                    f"compression must be one of {listing(COMPRESSIONS)}, or a dict of those by "
                    f"column, not {value!r}."
                )
        if not isinstance(precision, Mapping | None):
            raise ArgumentTypeError(
                f"precision is given by column, as in precision={{'x': {precision!r}}}."
            )
        chunk_bytes = parse_size("64KB" if chunk_size is None else chunk_size, "chunk_size")
        if chunk_bytes > limits.MAX_CHUNK_BYTES:
            raise ArgumentError(
                f"chunk_size is at most {format_size(limits.MAX_CHUNK_BYTES)}, not {chunk_size!r}."
            )
        return cls(
            mode,
            dict(compression) if isinstance(compression, Mapping) else compression,
            {name: check_precision(value) for name, value in (precision or {}).items()},
            chunk_bytes,
            chunk_size is None,
            frozenset(names_of(() if ragged is None else ragged)),
            check_attrs({} if attrs is None else attrs),
            parse_size(memory),
            lock,
            storage_options,
            progress,
        )

    def compression_of(self, column: str) -> str:
        compression = self.compression
        return compression if isinstance(compression, str) else compression.get(column, "auto")

    def named_columns(self) -> dict[str, Iterable[str]]:
        """Return the column names that each option mentions."""
        compression = () if isinstance(self.compression, str) else self.compression
        return {"compression": compression, "precision": self.precision, "ragged": self.ragged}

    def describe_layout(self) -> str:
        """Return text that differs whenever the options would store the same rows differently."""
        compression = self.compression
        chosen = compression if isinstance(compression, str) else sorted(compression.items())
        return repr((chosen, sorted(self.precision.items()), self.chunk_size, sorted(self.ragged)))
