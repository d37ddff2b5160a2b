"""Locate and decode the voxel data of a file, and verify that it is complete before memory is allocated for it."""

import bz2
import gzip
import zlib
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from functools import lru_cache, partial
from pathlib import Path
from typing import Literal

from numpy.typing import NDArray

from dcclnet_core.io.read_errors import UnreadableFileError
from dcclnet_core.utils.atomic_io import get_change_token

Compression = Literal["gzip", "zlib", "bzip2"]

_DECODERS: dict[str, Callable] = {"gzip": gzip.open, "bzip2": bz2.open}
_BLOCK_BYTES = 2**20
_MAX_DEFLATE_RATIO = 1032  # the theoretical limit of the deflate format
_TRAILER_BYTES = 4
# bzip2 can expand a few kilobytes to gigabytes, so above this size deflate's maximum ratio applies to it too.
_MAX_BZIP2_BYTES = 2**29
# A stream that exceeds both limits is first decompressed only to verify its size, unless its gzip trailer confirms it.
# zlib does not store the size, so its limit is higher, to avoid decompressing typical labels twice.
_MAX_UNVERIFIED_BYTES = {"gzip": 2**25, "bzip2": 2**25, "zlib": 2**28}
_MAX_UNVERIFIED_RATIO = 16


@dataclass(frozen=True)
class VoxelStream:
    """A raw or compressed range of a file that holds voxel data."""

    path: Path
    offset: int
    """The byte offset of the stream in the file."""
    byte_count: int
    """The decompressed size that the header declares."""
    compression: Compression | None = None
    compressed_byte_count: int = 0
    """The compressed size if the header declares it, else 0."""

    def require_complete(self) -> None:
        """Verify that the stream can hold the declared number of bytes.

        Truncation of a small compressed stream is detected later, by its decoder.

        Raises:
            UnreadableFileError: The file is missing or too short, or exceeds the bzip2 compression limit.
        """
        if not self.path.is_file():
            raise UnreadableFileError(
                "data-file-not-found",
                "its data file {path} does not exist. Copy it together with the header.",
                path=self.path,
            )
        available_bytes = max(self.path.stat().st_size - self.offset, 0)
        max_decoded_bytes = available_bytes * (_MAX_DEFLATE_RATIO if self.compression else 1)
        if self.compression == "bzip2":
            if self.byte_count > max(max_decoded_bytes, _MAX_BZIP2_BYTES):
                raise UnreadableFileError(
                    "compression-limit-exceeded",
                    "its header declares {byte_count:,} bytes of data in {available_bytes:,} bytes of bzip2, which is "
                    "over the compression limit. If the header is correct, save the file with gzip encoding.",
                    available_bytes=available_bytes,
                    byte_count=self.byte_count,
                )
        elif self.byte_count > max_decoded_bytes or self.compressed_byte_count > available_bytes:
            raise self._create_truncation_error()
        if (
            self.compression
            and self.byte_count > max(_MAX_UNVERIFIED_BYTES[self.compression], available_bytes * _MAX_UNVERIFIED_RATIO)
            and not (self.compression == "gzip" and self._read_trailer("little") == self.byte_count % 2**32)
            and _count_decoded_bytes(self, get_change_token(self.path)) < self.byte_count
        ):
            raise self._create_truncation_error()

    def matches_checksum(self, voxels: NDArray) -> bool:
        """Return whether the Adler-32 checksum at the end of a zlib stream matches the bytes of `voxels`."""
        return zlib.adler32(voxels.data) == self._read_trailer("big")

    def read_bytes(self) -> bytearray:
        """Read and decompress the stream.

        Returns:
            Exactly `byte_count` bytes.

        Raises:
            UnreadableFileError: The stream is truncated.
        """
        content = bytearray()
        for block in self._decode_blocks():
            content += block
        if len(content) < self.byte_count:
            raise self._create_truncation_error()
        del content[self.byte_count :]
        return content

    def _read_trailer(self, byte_order: Literal["little", "big"]) -> int:
        """Read the last four bytes: gzip's decompressed size modulo 2**32, or zlib's checksum."""
        end = self.offset + self.compressed_byte_count if self.compressed_byte_count else self.path.stat().st_size
        with self.path.open("rb") as file:
            file.seek(max(end - _TRAILER_BYTES, 0))
            return int.from_bytes(file.read(_TRAILER_BYTES), byte_order)

    def _decode_blocks(self) -> Iterator[bytes]:
        """Yield blocks of bounded size until `byte_count` is reached or the stream ends."""
        with self.path.open("rb") as file:
            file.seek(self.offset)
            blocks: Iterator[bytes]
            if self.compression == "zlib":
                blocks = _inflate_blocks(file.read(self.compressed_byte_count or -1))
            else:
                decoder = _DECODERS[self.compression](file) if self.compression else file
                blocks = iter(partial(decoder.read1, _BLOCK_BYTES), b"")
            remaining_bytes = self.byte_count
            try:
                while remaining_bytes > 0 and (block := next(blocks, b"")):
                    remaining_bytes -= len(block)
                    yield block
            except EOFError:
                return

    def _create_truncation_error(self) -> UnreadableFileError:
        return UnreadableFileError(
            "file-truncated",
            "its header declares {byte_count:,} bytes of data, but {file_name} contains fewer. It is truncated, or its "
            "header is wrong. Copy or export it again.",
            byte_count=self.byte_count,
            file_name=self.path.name,
        )


@lru_cache(maxsize=256)
def _count_decoded_bytes(stream: VoxelStream, change_token: tuple[int, ...]) -> int:
    return sum(map(len, stream._decode_blocks()))


def _inflate_blocks(compressed: bytes) -> Iterator[bytes]:
    decoder = zlib.decompressobj(zlib.MAX_WBITS | 32)  # Accept a zlib or a gzip wrapper, as MetaIO does.
    for start in range(0, len(compressed), _BLOCK_BYTES):
        pending = compressed[start : start + _BLOCK_BYTES]
        while not decoder.eof and (block := decoder.decompress(pending, _BLOCK_BYTES)):
            pending = decoder.unconsumed_tail
            yield block
