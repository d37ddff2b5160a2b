"""Parse the header of a DICOM file into slices, and verify that its pixel data is complete without loading it."""

import io
import tempfile
import warnings
import zlib
from collections.abc import Iterator
from contextlib import contextmanager
from itertools import product
from pathlib import Path
from typing import BinaryIO, cast

from pydicom import uid
from pydicom.encaps import parse_basic_offsets, parse_fragments
from pydicom.filereader import data_element_generator, read_preamble
from pydicom.tag import BaseTag

from dcclnet_core.io.dicom.attributes import (
    HEADER_TAGS,
    Elements,
    apply_real_world_mapping,
    decode_attributes,
    decode_functional_groups,
)
from dcclnet_core.io.dicom.geometry import has_valid_geometry
from dcclnet_core.io.dicom.records import (
    TRUNCATED_MESSAGE,
    Attributes,
    CorruptFileError,
    ImageFile,
    ParsedFile,
    Slice,
    UnsupportedReason,
    compute_decoded_size_limit,
)
from dcclnet_core.messages import Message

# pydicom warns of each deviation from the standard that it tolerates. `catch_warnings` is not thread-safe.
warnings.filterwarnings("ignore", category=UserWarning, module=r"pydicom\.")

SCAN_STORAGE_CLASSES = frozenset(
    (
        *(uid.CTImageStorage, uid.EnhancedCTImageStorage, uid.LegacyConvertedEnhancedCTImageStorage),
        *(uid.MRImageStorage, uid.EnhancedMRImageStorage, uid.LegacyConvertedEnhancedMRImageStorage),
        uid.PositronEmissionTomographyImageStorage,
        *(uid.EnhancedPETImageStorage, uid.LegacyConvertedEnhancedPETImageStorage),
    )
)
_SKIPPED_CLASSES: dict[str, UnsupportedReason] = {
    uid.MediaStorageDirectoryStorage: UnsupportedReason.NO_IMAGE,
    uid.RTStructureSetStorage: UnsupportedReason.SEGMENTATION,
    uid.SegmentationStorage: UnsupportedReason.SEGMENTATION,
    uid.SurfaceSegmentationStorage: UnsupportedReason.SEGMENTATION,
    # Label Map Segmentation Storage, for which pydicom 3.0 has no constant.
    "1.2.840.10008.5.1.4.1.1.66.7": UnsupportedReason.SEGMENTATION,
}
_FLOAT_PIXEL_DATA_TAGS = 0x7FE00008, 0x7FE00009
_PIXEL_DATA_TAGS = frozenset((*_FLOAT_PIXEL_DATA_TAGS, 0x7FE00010))
_UNDEFINED_LENGTH = 0xFFFFFFFF
_FILE_META_GROUP = 0x0002
_TAG_BYTES = 4
_DELIMITER_BYTES = 8
_CHUNK_BYTES = 1 << 14
_MIN_FRAME_SIZE_LIMIT = 32 << 20
_MAX_IN_MEMORY_BYTES = 32 << 20


def parse_file(path: Path) -> ParsedFile:
    """Parse the header of `path`, and return its slices or the reason that it is corrupt or unsupported."""
    elements: Elements = {}
    try:
        with open_dataset(path, elements) as (stream, file_meta):
            if unsupported_reason := _SKIPPED_CLASSES.get(get_storage_class(file_meta)):
                return ParsedFile(file_meta, unsupported_reason=unsupported_reason)
            return _parse_dataset(path, stream, file_meta.get_text("TransferSyntaxUID"), elements)
    except CorruptFileError as error:
        cause = error.reason
    except PermissionError:
        cause = "permission to open it is denied"
    except Exception:  # pydicom raises many types for a corrupt file, including MemoryError for an invalid length.
        cause = TRUNCATED_MESSAGE
    return ParsedFile(decode_attributes(elements), corruption_reason=cause)


def get_storage_class(attributes: Attributes) -> str:
    """Return the SOP class UID in `attributes`, or an empty string if there is none."""
    return attributes.get_text("SOPClassUID") or attributes.get_text("MediaStorageSOPClassUID")


@contextmanager
def open_dataset(path: Path, elements: Elements) -> Iterator[tuple[BinaryIO, Attributes]]:
    """Open the data set of a DICOM file, and inflate it if the file is deflated.

    `pydicom.dcmread` is not used, because it inflates a file in memory without a size limit.

    Args:
        path: The DICOM file.
        elements: Receives the elements of the file meta information, even if a later step fails.

    Yields:
        A stream at the start of the data set, and the decoded file meta information.

    Raises:
        CorruptFileError: The inflated size is implausible for the size of the file.
    """
    with path.open("rb") as file:
        read_preamble(file, force=True)
        for element in data_element_generator(
            file, _is_implicit_vr(file), is_little_endian=True, stop_when=lambda tag, *_: tag >> 16 != _FILE_META_GROUP
        ):
            elements[int(element.tag)] = element
        file_meta = decode_attributes(elements)
        if file_meta.get_text("TransferSyntaxUID") != uid.DeflatedExplicitVRLittleEndian:
            yield file, file_meta
            return
        size_limit = compute_decoded_size_limit(path.stat().st_size)
        with tempfile.SpooledTemporaryFile(_MAX_IN_MEMORY_BYTES) as inflated:
            inflater = zlib.decompressobj(-zlib.MAX_WBITS)
            while not inflater.eof and (chunk := file.read(_CHUNK_BYTES)):
                inflated.write(inflater.decompress(chunk))
                if inflated.tell() > size_limit:
                    raise CorruptFileError(
                        Message(
                            "it inflates to over {size_limit:,} bytes, too many for its file size",
                            size_limit=size_limit,
                        )
                    )
            inflated.seek(0)
            yield cast(BinaryIO, inflated), file_meta


def _is_implicit_vr(stream: BinaryIO) -> bool:
    """Infer the VR encoding from the next element, since the transfer syntax may be absent or wrong."""
    tag_and_vr = stream.read(_TAG_BYTES + 2)
    stream.seek(-len(tag_and_vr), io.SEEK_CUR)
    vr = tag_and_vr[_TAG_BYTES:]
    return not (vr.isalpha() and vr.isupper())


def _parse_dataset(path: Path, stream: BinaryIO, transfer_syntax: str, elements: Elements) -> ParsedFile:
    pixel_extents: list[tuple[int, int, int]] = []  # tag, offset and length

    def stop_at_pixel_data(tag: BaseTag, _: str | None, length: int) -> bool:
        is_pixel_data = int(tag) in _PIXEL_DATA_TAGS
        if is_pixel_data:
            pixel_extents.append((int(tag), stream.tell(), length))
        return is_pixel_data

    is_little_endian = transfer_syntax != uid.ExplicitVRBigEndian
    for element in data_element_generator(
        stream, _is_implicit_vr(stream), is_little_endian, stop_at_pixel_data, specific_tags=HEADER_TAGS
    ):
        elements[int(element.tag)] = element
    attributes = decode_attributes(elements)
    if unsupported_reason := _SKIPPED_CLASSES.get(get_storage_class(attributes)):
        return ParsedFile(attributes, unsupported_reason=unsupported_reason)
    if not pixel_extents:  # The directory's other files decide whether this storage class needs pixel data.
        raise CorruptFileError(Message("{cause}, and has no PixelData", cause=TRUNCATED_MESSAGE))
    pixel_tag, offset, length = pixel_extents[0]
    if unsupported_reason := _find_unsupported_pixel_format(attributes, pixel_tag):
        return ParsedFile(attributes, unsupported_reason=unsupported_reason)
    file = _locate_pixel_data(path, stream, attributes, transfer_syntax, offset, length)
    frames = [attributes | groups for groups in decode_functional_groups(elements, file.frame_count)]
    if not frames:
        return ParsedFile(attributes, unsupported_reason=UnsupportedReason.NO_FRAME_GEOMETRY)
    slices = tuple(Slice(file, index, frame) for index, frame in enumerate(apply_real_world_mapping(frames)))
    if not all(has_valid_geometry(image_slice.attributes) for image_slice in slices):
        return ParsedFile(attributes, unsupported_reason=UnsupportedReason.NO_GEOMETRY)
    if attributes.get_text("Modality") != "MR":  # MR values have no unit, so their rescaling is optional.
        _require_numeric_rescaling(frames)
    return ParsedFile(attributes, slices)


def _require_numeric_rescaling(frames: list[Attributes]) -> None:
    for frame, keyword in product(frames, ("RescaleSlope", "RescaleIntercept")):
        if text := frame.get_text(keyword):
            raise CorruptFileError(
                Message("its {keyword} is '{text}', which is not a number", keyword=keyword, text=text)
            )


def _find_unsupported_pixel_format(attributes: Attributes, pixel_tag: int) -> UnsupportedReason | None:
    if "MOSAIC" in attributes.get_text("ImageType"):
        return UnsupportedReason.MOSAIC
    has_palette = attributes.get_text("PhotometricInterpretation") == "PALETTE COLOR"
    if has_palette or (attributes.get_number("SamplesPerPixel") or 1) > 1:
        return UnsupportedReason.COLOR
    if pixel_tag in _FLOAT_PIXEL_DATA_TAGS or attributes.get_number("BitsAllocated") not in (8, 16, 32):
        return UnsupportedReason.BIT_DEPTH
    return None


def _locate_pixel_data(
    path: Path, stream: BinaryIO, attributes: Attributes, transfer_syntax: str, offset: int, length: int
) -> ImageFile:
    columns, rows, frame_count, bits_allocated, bits_stored = (
        int(attributes.get_number(keyword) or 0)
        for keyword in ("Columns", "Rows", "NumberOfFrames", "BitsAllocated", "BitsStored")
    )
    file = ImageFile(
        path,
        attributes,
        transfer_syntax,
        pixel_offset=offset,
        is_encapsulated=length == _UNDEFINED_LENGTH,
        stored_bytes=path.stat().st_size,
        size=(columns, rows),
        frame_count=max(frame_count, 1),
        bits_allocated=bits_allocated,
        bits_stored=bits_stored if 0 < bits_stored < bits_allocated else bits_allocated,
        is_signed=attributes.get_number("PixelRepresentation") == 1,
    )
    available_bytes = stream.seek(0, io.SEEK_END) - offset
    if file.is_encapsulated:
        fragment_count = _count_fragments(stream, offset, offset + available_bytes)
        frame_limit = compute_decoded_size_limit(available_bytes // file.frame_count, _MIN_FRAME_SIZE_LIMIT)
        is_complete = fragment_count >= file.frame_count and file.frame_bytes <= frame_limit
    else:
        available_bytes = min(length, available_bytes)
        is_complete = file.frame_bytes * file.frame_count <= available_bytes
    if not (is_complete and file.frame_bytes):
        raise CorruptFileError(
            Message(
                "{cause}, as it declares {columns}x{rows}x{frame_count} voxels "
                "but has {available_bytes:,} bytes of pixel data",
                columns=columns,
                rows=rows,
                available_bytes=available_bytes,
                cause=TRUNCATED_MESSAGE,
                frame_count=file.frame_count,
            )
        )
    return file


def _count_fragments(stream: BinaryIO, start: int, end: int) -> int:
    stream.seek(start)
    parse_basic_offsets(stream)
    fragment_count, offsets = parse_fragments(stream)
    stream.seek(offsets[-1] + _TAG_BYTES)
    last_length = int.from_bytes(stream.read(4), "little")
    # Only the sequence delimiter proves that the file was not truncated between two fragments.
    delimiter_bytes = _DELIMITER_BYTES if fragment_count > 1 else 0
    if stream.tell() + last_length + delimiter_bytes > end:
        raise CorruptFileError(TRUNCATED_MESSAGE)
    return fragment_count
