"""The DICOM attributes that the reader uses, and their decoding from data elements."""

import math
import struct
from functools import lru_cache

from pydicom.datadict import dictionary_VR, tag_for_keyword
from pydicom.dataelem import DataElement, RawDataElement, convert_raw_data_element
from pydicom.dataset import Dataset
from pydicom.tag import BaseTag, Tag

from dcclnet_core.io.dicom.records import Attributes, CorruptFileError
from dcclnet_core.messages import Message

Elements = dict[int, RawDataElement | DataElement]

_KEYWORDS = (
    # Identity
    "MediaStorageSOPClassUID",
    "TransferSyntaxUID",
    "SOPClassUID",
    "SOPInstanceUID",
    "PatientID",
    "PatientName",
    "StudyInstanceUID",
    "SeriesInstanceUID",
    "FrameOfReferenceUID",
    "SeriesNumber",
    "SeriesDescription",
    "Modality",
    # Pixels
    "Rows",
    "Columns",
    "NumberOfFrames",
    "SamplesPerPixel",
    "PhotometricInterpretation",
    "BitsAllocated",
    "BitsStored",
    "PixelRepresentation",
    "RescaleSlope",
    "RescaleIntercept",
    "RealWorldValueSlope",
    "RealWorldValueIntercept",
    # Geometry
    "ImagePositionPatient",
    "ImageOrientationPatient",
    "PixelSpacing",
    "SliceThickness",
    "SpacingBetweenSlices",
    "StackID",
    "InStackPositionNumber",
    # Contrast
    "ImageType",
    "FrameType",
    "ComplexImageComponent",
    "EchoNumbers",
    "EchoTime",
    "EffectiveEchoTime",
    "RepetitionTime",
    "InversionTime",
    "FlipAngle",
    "ScanningSequence",
    "ConvolutionKernel",
    "KVP",
    "ContrastBolusAgent",
    "DiffusionBValue",
    "DiffusionGradientOrientation",
    # Time
    "TemporalPositionIdentifier",
    "TemporalPositionIndex",
    "TemporalPositionTimeOffset",
    "TriggerTime",
    "NominalCardiacTriggerDelayTime",
    "NominalPercentageOfCardiacPhase",
    "NominalPercentageOfRespiratoryPhase",
    "FrameReferenceTime",
    "AcquisitionDate",
    "AcquisitionTime",
    "AcquisitionDateTime",
    "FrameAcquisitionDateTime",
    "FrameReferenceDateTime",
    "AcquisitionNumber",
    "FrameAcquisitionNumber",
    "DimensionIndexValues",
    "ImageIndex",
    "InstanceNumber",
    # Expected counts
    "ImagesInAcquisition",
    "NumberOfSlices",
    "NumberOfTemporalPositions",
    "NumberOfTimeSlices",
    "CardiacNumberOfImages",
    "ConcatenationUID",
    "InConcatenationNumber",
    "InConcatenationTotalNumber",
)
# By private creator: the tag in the vendor's customary block, the keyword that this package assigns, and the VR.
_PRIVATE_ATTRIBUTES = {
    "SIEMENS MR HEADER": ((0x0019100C, "SiemensBValue", "IS"), (0x0019100E, "SiemensGradient", "FD")),
    "GEMS_PARM_01": ((0x00431039, "GEBValue", "IS"), (0x0043102F, "GEComponent", "SS")),
    "GEMS_ACQU_01": (
        (0x001910BB, "GradientX", "DS"),
        (0x001910BC, "GradientY", "DS"),
        (0x001910BD, "GradientZ", "DS"),
    ),
    "PHILIPS IMAGING DD 001": (
        (0x20011003, "PhilipsBValue", "FL"),
        (0x20011008, "PhilipsPhaseNumber", "IS"),
        (0x20011018, "PhilipsSliceCount", "SL"),
    ),
    "PHILIPS MR IMAGING DD 001": (
        (0x200510B0, "GradientX", "FL"),
        (0x200510B1, "GradientY", "FL"),
        (0x200510B2, "GradientZ", "FL"),
    ),
    "PHILIPS MR IMAGING DD 005": (
        (0x20051412, "PhilipsBValueNumber", "IS"),
        (0x20051413, "PhilipsGradientNumber", "IS"),
        (0x20051429, "PhilipsLabelType", "CS"),
    ),
}
# In ascending precedence. Legacy converted files keep the attributes of their source files in the first two.
_FUNCTIONAL_GROUP_TAGS = tuple(
    Tag(f"{name}Sequence")
    for name in (
        "UnassignedSharedConvertedAttributes",
        "UnassignedPerFrameConvertedAttributes",
        "PixelMeasures",
        "PlanePosition",
        "PlaneOrientation",
        "PixelValueTransformation",
        "FrameContent",
        "CTImageFrameType",
        "MRImageFrameType",
        "PETFrameType",
        "MREcho",
        "MRTimingAndRelatedParameters",
        "MRDiffusion",
        "DiffusionGradientDirection",
        "CardiacSynchronization",
        "RespiratorySynchronization",
        "TemporalPosition",
        "RealWorldValueMapping",
        "CTReconstruction",
        "CTXRayDetails",
    )
)
_SHARED_GROUPS_TAG = 0x52009229
_PER_FRAME_GROUPS_TAG = 0x52009230
_BINARY_FORMATS = {"US": "H", "SS": "h", "UL": "L", "SL": "l", "FL": "f", "FD": "d"}


def _get_creator_tag(tag: int) -> int:
    """Return the tag (gggg,00xx) of the private creator that reserves the private tag (gggg,xxee)."""
    return (tag & 0xFFFF0000) | ((tag >> 8) & 0xFF)


# The keyword, the VR and any private creator of each tag.
_DEFINITIONS = {tag_for_keyword(keyword) or 0: (keyword, dictionary_VR(keyword), "") for keyword in _KEYWORDS} | {
    tag: (keyword, vr, creator) for creator, entries in _PRIVATE_ATTRIBUTES.items() for tag, keyword, vr in entries
}
HEADER_TAGS: list[BaseTag | int] = [
    *_DEFINITIONS,
    *{_get_creator_tag(tag) for tag, (_, _, creator) in _DEFINITIONS.items() if creator},
    _SHARED_GROUPS_TAG,
    _PER_FRAME_GROUPS_TAG,
]


def decode_attributes(elements: Elements) -> Attributes:
    """Return the known attributes among `elements`, decoded. A number that cannot be parsed is stored as text."""
    attributes = Attributes()
    for tag, element in elements.items():
        if tag not in _DEFINITIONS or not isinstance(element, RawDataElement):
            continue
        keyword, vr, creator = _DEFINITIONS[tag]
        if not element.value or len(element.value) != element.length:
            continue
        if creator and not _has_creator(elements, tag, creator):
            continue
        stored_vr = vr if element.VR in (None, "UN") else element.VR
        value = _decode_value(element.value, stored_vr, element.is_little_endian)
        if isinstance(value, tuple):
            attributes.numbers[keyword] = value
        if keyword == "SeriesNumber":  # Case names contain its original text.
            attributes.texts[keyword] = _decode_text(element.value)
        elif value and isinstance(value, str):
            attributes.texts[keyword] = value
    return attributes


def decode_functional_groups(elements: Elements, frame_count: int) -> list[Attributes]:
    """Decode the shared and per-frame functional groups of a file.

    Args:
        elements: The top-level elements of the file.
        frame_count: Its NumberOfFrames, or 1 for a single-frame file.

    Returns:
        The attributes of each frame, or an empty list for a multi-frame file without per-frame groups.

    Raises:
        CorruptFileError: The number of per-frame groups differs from `frame_count`.
    """
    shared_items, frame_items = (
        _get_sequence_items(elements.get(tag)) for tag in (_SHARED_GROUPS_TAG, _PER_FRAME_GROUPS_TAG)
    )
    shared_attributes = _decode_groups(shared_items[0]) if shared_items else Attributes()
    if not frame_items:
        return [shared_attributes] if frame_count == 1 else []
    if len(frame_items) != frame_count:
        raise CorruptFileError(
            Message(
                "its NumberOfFrames is {frame_count:,}, but it describes {item_count:,} frames",
                frame_count=frame_count,
                item_count=len(frame_items),
            )
        )
    return [shared_attributes | _decode_groups(item) for item in frame_items]


def apply_real_world_mapping(frames: list[Attributes]) -> list[Attributes]:
    """Return PET `frames` with their linear Real World Value Mapping as their rescale slope and intercept.

    `frames` is returned unchanged if any frame is not PET, lacks the mapping, or already has a rescaling.
    """
    rescaling_keywords = {"RealWorldValueSlope": "RescaleSlope", "RealWorldValueIntercept": "RescaleIntercept"}
    for frame in frames:
        is_rescaled = frame.get_number("RescaleSlope") not in (None, 1) or frame.get_number("RescaleIntercept")
        if is_rescaled or frame.get_text("Modality") != "PT" or not frame.numbers.keys() >= rescaling_keywords.keys():
            return frames
    return [
        frame | Attributes(numbers={target: frame.numbers[source] for source, target in rescaling_keywords.items()})
        for frame in frames
    ]


def _decode_groups(item: Dataset) -> Attributes:
    elements = _get_elements(item)
    for tag in _FUNCTIONAL_GROUP_TAGS:
        for group in _get_sequence_items(elements.get(int(tag)))[:1]:
            elements |= _get_elements(group)
    return decode_attributes(elements)


def _get_elements(item: Dataset) -> Elements:
    """Return the elements of `item` undecoded. Iterating over a `Dataset` would decode them."""
    return {int(tag): element for tag, element in item.items()}


def _get_sequence_items(element: RawDataElement | DataElement | None) -> list[Dataset]:
    if isinstance(element, RawDataElement):
        element = convert_raw_data_element(element)
    return list(element.value) if element is not None and element.VR == "SQ" else []


def _has_creator(elements: Elements, tag: int, creator: str) -> bool:
    """Return whether the block of `tag` belongs to `creator`. An absent creator matches, as anonymizers remove it."""
    creator_element = elements.get(_get_creator_tag(tag))
    return creator_element is None or _decode_text(creator_element.value or b"").upper() == creator


@lru_cache(maxsize=4096)  # Most values repeat in every file of a series.
def _decode_value(value: bytes, vr: str, is_little_endian: bool) -> str | tuple[float, ...]:
    if vr not in _BINARY_FORMATS and vr not in ("DS", "IS"):
        return _decode_text(value)
    try:
        if vr in _BINARY_FORMATS:
            element_format = f"{'<' if is_little_endian else '>'}{_BINARY_FORMATS[vr]}"
            numbers = tuple(float(number) for (number,) in struct.iter_unpack(element_format, value))
        else:  # Some exporters write the decimal comma of their locale.
            numbers = tuple(map(float, _decode_text(value).replace(",", ".").rstrip("\\ ").split("\\")))
    except (ValueError, struct.error):
        return _decode_text(value)
    return numbers if all(map(math.isfinite, numbers)) else _decode_text(value)


def _decode_text(value: bytes) -> str:
    """Decode as UTF-8, and escape invalid bytes. Case and patient names in stored runs depend on this exact form."""
    return value.decode(errors="surrogateescape").encode(errors="backslashreplace").decode().strip(" \0")
