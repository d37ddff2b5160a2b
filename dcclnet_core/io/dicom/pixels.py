"""Decode slices to their modality values: stored values times RescaleSlope, plus RescaleIntercept.

PhotometricInterpretation concerns only display, so MONOCHROME1 is not inverted.
"""

import struct
import tempfile
from collections import defaultdict
from collections.abc import Collection, Iterator, Sequence
from pathlib import Path

import numpy as np
import SimpleITK as sitk
from numpy.typing import NDArray
from pydicom import uid
from pydicom.dataset import Dataset, FileMetaDataset
from pydicom.encaps import encapsulate, generate_frames

from dcclnet_core.errors import InputError, is_out_of_memory
from dcclnet_core.io.dicom.parser import open_dataset
from dcclnet_core.io.dicom.records import (
    TRUNCATED_MESSAGE,
    CorruptFileError,
    ImageFile,
    Slice,
    create_corrupt_file_error,
)
from dcclnet_core.io.itk_locale import preserve_utf8_paths
from dcclnet_core.messages import Message

_JPEG_START = b"\xff\xd8"
_JPEG_2000_START = b"\xff\x4f\xff\x51"
# The start-of-frame markers of JPEG, whose range also contains DHT, JPG and DAC, and of JPEG-LS (0xF7).
_JPEG_FRAME_MARKERS = {*range(0xC0, 0xD0), 0xF7} - {0xC4, 0xC8, 0xCC}
_JPEG_FILL_BYTE = 0xFF
# The byte offsets of the image size from a start-of-frame marker, and from the start of a JPEG 2000 codestream.
_JPEG_SIZE_OFFSET = 5
_JPEG_2000_SIZE_OFFSET = 8
_DECODABLE_SYNTAXES = {
    *(uid.JPEGBaseline8Bit, uid.JPEGExtended12Bit, uid.JPEGLossless, uid.JPEGLosslessSV1, uid.RLELossless),
    *uid.JPEGLSTransferSyntaxes,
    *uid.JPEG2000TransferSyntaxes,
}


def read_slices(slices: Sequence[Slice]) -> NDArray:
    """Decode and rescale slices, opening each file once.

    Args:
        slices: Slices of equal size, in the order of the result.

    Returns:
        The modality values, as [Z, Y, X].

    Raises:
        InputError: A file is corrupt, or its transfer syntax is unsupported.
    """
    slices_by_file: dict[ImageFile, dict[int, Slice]] = defaultdict(dict)
    for image_slice in slices:
        slices_by_file[image_slice.file][image_slice.index] = image_slice
    planes = {}
    for file, slices_by_index in slices_by_file.items():
        read_frames = _decompress_frames if file.is_encapsulated else _read_native_frames
        try:
            for index, stored_values in read_frames(file, slices_by_index):
                image_slice = slices_by_index[index]
                planes[image_slice] = _rescale_values(_clear_unused_bits(stored_values, file), image_slice)
        except CorruptFileError as error:
            raise create_corrupt_file_error(file.path, error.reason) from error
        except (RuntimeError, ValueError, struct.error) as error:
            if is_out_of_memory(error):
                raise
            raise create_corrupt_file_error(file.path, TRUNCATED_MESSAGE) from error
        if not all(image_slice in planes for image_slice in slices_by_index.values()):
            cause = Message("it has fewer than its {frame_count} frames", frame_count=file.frame_count)
            raise create_corrupt_file_error(file.path, cause)
    return np.stack([planes[image_slice] for image_slice in slices])


def _read_native_frames(file: ImageFile, indices: Collection[int]) -> Iterator[tuple[int, NDArray]]:
    byte_order = ">" if file.transfer_syntax == uid.ExplicitVRBigEndian else "<"
    dtype = np.dtype(f"{byte_order}{'i' if file.is_signed else 'u'}{file.bits_allocated // 8}")
    with open_dataset(file.path, {}) as (stream, _):
        for index in indices:
            stream.seek(file.pixel_offset + index * file.frame_bytes)
            stored_values = np.frombuffer(stream.read(file.frame_bytes), dtype).reshape(file.size[::-1])
            yield index, stored_values.astype(dtype.newbyteorder("="), copy=False)


def _decompress_frames(file: ImageFile, indices: Collection[int]) -> Iterator[tuple[int, NDArray]]:
    if file.transfer_syntax not in _DECODABLE_SYNTAXES:
        raise InputError(
            "unsupported-encoding",
            "{path} has the transfer syntax '{transfer_syntax}', which cannot be decoded. Export the series "
            "uncompressed.",
            path=file.path,
            transfer_syntax=uid.UID(file.transfer_syntax).name,
        )
    with open_dataset(file.path, {}) as (stream, _):
        stream.seek(file.pixel_offset)
        for index, codestream in enumerate(generate_frames(stream, number_of_frames=file.frame_count)):
            if index in indices:
                yield index, _decode_codestream(file, codestream).reshape(file.size[::-1])


def _decode_codestream(file: ImageFile, codestream: bytes) -> NDArray:
    """Decode one compressed frame, without the attributes that would make GDCM invert, rescale or reject it."""
    dataset = _create_frame_dataset(file, codestream)
    if file.transfer_syntax == uid.RLELossless:  # GDCM fails on some valid RLE files.
        return dataset.pixel_array
    size = _get_codestream_size(codestream)
    if size != file.size:  # GDCM would allocate memory for either size.
        raise CorruptFileError(
            Message(
                "its Columns and Rows are {declared_size}, but its compressed image is {size}",
                size=size,
                declared_size=file.size,
            )
        )
    with tempfile.TemporaryDirectory() as temporary_directory, preserve_utf8_paths():
        path = Path(temporary_directory) / "frame.dcm"
        dataset.save_as(path, enforce_file_format=True)
        return sitk.GetArrayFromImage(sitk.ReadImage(str(path), imageIO="GDCMImageIO"))


def _get_codestream_size(codestream: bytes) -> tuple[int, int]:
    """Return the columns and rows in a JPEG or JPEG-LS frame header, or in a JPEG 2000 SIZ segment."""
    if not codestream.startswith(_JPEG_START):
        size_offset = codestream.index(_JPEG_2000_START) + _JPEG_2000_SIZE_OFFSET
        right, bottom, left, top = struct.unpack_from(">4L", codestream, size_offset)
        return right - left, bottom - top
    offset = len(_JPEG_START)
    while True:
        marker, length = struct.unpack_from(">xBH", codestream, offset)
        if marker in _JPEG_FRAME_MARKERS:
            rows, columns = struct.unpack_from(">2H", codestream, offset + _JPEG_SIZE_OFFSET)
            return columns, rows
        offset += 1 if marker == _JPEG_FILL_BYTE else 2 + length  # `length` excludes the two-byte marker.


def _create_frame_dataset(file: ImageFile, codestream: bytes) -> Dataset:
    dataset = Dataset()
    dataset.file_meta = FileMetaDataset()
    dataset.file_meta.TransferSyntaxUID = uid.UID(file.transfer_syntax)
    dataset.SOPClassUID = uid.SecondaryCaptureImageStorage
    dataset.SOPInstanceUID = "2.25.0"
    dataset.Columns, dataset.Rows = file.size
    dataset.SamplesPerPixel = 1
    dataset.PhotometricInterpretation = "MONOCHROME2"
    dataset.BitsAllocated = file.bits_allocated
    dataset.BitsStored = file.bits_stored
    dataset.HighBit = file.bits_stored - 1
    dataset.PixelRepresentation = int(file.is_signed)
    dataset.add_new("PixelData", "OB", encapsulate([codestream]))
    return dataset


def _clear_unused_bits(stored_values: NDArray, file: ImageFile) -> NDArray:
    """Clear the bits above BitsStored, which may hold an overlay. The right shift sign-extends signed values."""
    unused_bits = 8 * stored_values.itemsize - file.bits_stored
    return (stored_values << unused_bits) >> unused_bits if unused_bits > 0 else stored_values


def _rescale_values(stored_values: NDArray, image_slice: Slice) -> NDArray:
    """Rescale to the smallest integer type for every possible value, or to float64 if fractional or too large."""
    slope = image_slice.attributes.get_number("RescaleSlope") or 1.0
    intercept = image_slice.attributes.get_number("RescaleIntercept") or 0.0
    if slope == 1 and intercept == 0:
        return stored_values
    values = stored_values * slope + intercept
    if not (slope.is_integer() and intercept.is_integer()):
        return values
    value_count = 1 << image_slice.file.bits_stored
    min_stored_value = -value_count // 2 if image_slice.file.is_signed else 0
    min_value, max_value = sorted(
        limit * slope + intercept for limit in (min_stored_value, min_stored_value + value_count - 1)
    )
    dtypes = ("u1", "u2", "u4") if min_value >= 0 else ("i1", "i2", "i4")
    for dtype in dtypes:
        if np.iinfo(dtype).min <= min_value and max_value <= np.iinfo(dtype).max:
            return values.astype(dtype)
    return values
