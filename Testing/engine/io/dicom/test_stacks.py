"""Frame order, joined stacks, multi-frame files and pixel values, on files written with pydicom."""

import itertools
import locale
import tracemalloc
from types import SimpleNamespace
from unittest.mock import ANY, Mock, call

import numpy as np
import pydicom
import pytest
import SimpleITK as sitk
from pydicom import uid
from pydicom.dataset import Dataset, FileMetaDataset
from pydicom.encaps import encapsulate, generate_frames

from dcclnet_core import api
from dcclnet_core.data.discovery.directory_scan import (
    create_skipped_file_findings,
    discover_series,
    list_directory_contents,
)
from dcclnet_core.data.discovery.loader import load_dataset
from dcclnet_core.data.export import export_dataset
from dcclnet_core.errors import InputError
from dcclnet_core.io import itk_locale
from dcclnet_core.io.image_reader import read_header, read_scan
from dcclnet_core.schemas import cases

ROW = np.array([2, 2, 1]) / 3
COLUMN = np.array([-2, 1, 2]) / 3
NORMAL = np.cross(ROW, COLUMN)
ORIGIN = np.array([-10.0, 20.0, 5.0])
VOXELS = np.random.default_rng(0).integers(0, 4000, (3, 6, 5, 7)).astype(np.uint16)  # frame, z, y, x
FILE_NUMBERS = itertools.count()


def create_item(**attributes):
    """Create a data set. A value of None omits its attribute, and `raw` maps a tag to its VR and value."""
    item = Dataset()
    for tag, (vr, value) in attributes.pop("raw", {}).items():
        item.add_new(tag, vr, value)
    item.update({keyword: value for keyword, value in attributes.items() if value is not None})
    return item


def get_position(normal_offset, decimals=6):
    return (ORIGIN + normal_offset * NORMAL).round(decimals).tolist()


def write_image(directory, pixels, normal_offset=0, syntax=uid.ExplicitVRLittleEndian, **attributes):
    number = next(FILE_NUMBERS)
    defaults = {
        "SOPClassUID": uid.MRImageStorage,
        "SOPInstanceUID": f"2.25.{number + 1}",
        "StudyInstanceUID": "1.2",
        "SeriesInstanceUID": "1.2.3",
        "SeriesNumber": 3,
        "PatientID": "P1",
        "Modality": "MR",
        "ImageType": ["ORIGINAL", "PRIMARY"],
        "ImagePositionPatient": get_position(normal_offset),
        "ImageOrientationPatient": np.round([*ROW, *COLUMN], 8).tolist(),
        "PixelSpacing": [0.8, 0.7],
        "SliceThickness": 2.5,
        "Rows": pixels.shape[-2],
        "Columns": pixels.shape[-1],
        "SamplesPerPixel": 1,
        "PhotometricInterpretation": "MONOCHROME2",
        "BitsAllocated": 16,
        "BitsStored": 12,
        "HighBit": 11,
        "PixelRepresentation": 0,
        "PixelData": pixels.astype(">u2" if syntax == uid.ExplicitVRBigEndian else "<u2").tobytes(),
    }
    dataset = create_item(**defaults | attributes)
    dataset.file_meta = FileMetaDataset()
    dataset.file_meta.TransferSyntaxUID = uid.ExplicitVRLittleEndian if syntax == uid.RLELossless else syntax
    if syntax == uid.RLELossless:
        dataset.compress(syntax)
    directory.mkdir(parents=True, exist_ok=True)
    # Multiplication modulo a prime gives unique names that are not in the order of writing.
    path = directory / f"{number * 7919 % 100_003:06}.dcm"
    dataset.save_as(path, enforce_file_format=True)
    return path


def write_stack(directory, indices=range(6), frame=0, **attributes):
    return [write_image(directory, VOXELS[frame, z], 3 * z, InstanceNumber=z + 1, **attributes) for z in indices]


def write_frames(directory, get_attributes, instance_numbers=None):
    """Write a 4D series with `get_attributes(t, z)` for each image. Instance numbers are shuffled by default."""
    numbers = np.random.default_rng(1).permutation(18).reshape(3, 6) if instance_numbers is None else instance_numbers
    for t, z in np.ndindex(3, 6):
        path = write_image(directory, VOXELS[t, z], 3 * z, InstanceNumber=int(numbers[t, z]), **get_attributes(t, z))
    return path


def create_groups(groups):
    return create_item(**{f"{name}Sequence": [create_item(**values)] for name, values in groups.items()})


def write_enhanced(directory, frames, shared_groups=None, **attributes):
    """Write a multi-frame file. Each of `frames` is a tuple of pixels, offset along the normal and extra groups."""
    frames = [frames[index] for index in np.random.default_rng(2).permutation(len(frames))]
    shared = create_groups(
        {
            "PlaneOrientation": {"ImageOrientationPatient": np.round([*ROW, *COLUMN], 8).tolist()},
            "PixelMeasures": {"PixelSpacing": [0.8, 0.7], "SliceThickness": 3},
        }
        | (shared_groups or {})
    )
    per_frame = [
        create_groups({"PlanePosition": {"ImagePositionPatient": get_position(normal_offset)}} | groups)
        for _, normal_offset, groups in frames
    ]
    defaults = dict.fromkeys(("ImagePositionPatient", "ImageOrientationPatient", "PixelSpacing", "SliceThickness")) | {
        "SOPClassUID": uid.EnhancedMRImageStorage,
        "NumberOfFrames": len(frames),
        "SharedFunctionalGroupsSequence": [shared],
        "PerFrameFunctionalGroupsSequence": per_frame,
    }
    return write_image(directory, np.stack([pixels for pixels, *_ in frames]), **defaults | attributes)


def assert_volume(path, expected, warning_codes=()):
    header = read_header(path, "image")
    assert np.array_equal([header.load_frame(frame) for frame in range(header.frame_count)], expected)
    assert header.grid.origin == pytest.approx(ORIGIN, abs=1e-5)
    assert header.grid.spacing == pytest.approx((0.7, 0.8, 3))
    assert header.grid.direction_matrix == pytest.approx(np.column_stack([ROW, COLUMN, NORMAL]), abs=1e-5)
    assert tuple(code for code, _ in header.warnings) == warning_codes


def list_scans(directory):
    return [file.path for file in list_directory_contents(directory).files]


FRAME_ATTRIBUTES = {
    "temporal position": lambda t, z: {"TemporalPositionIdentifier": t + 1},
    "trigger time": lambda t, z: {"TriggerTime": 40 * t + z},
    "trigger jitter": lambda t, z: {"TriggerTime": 300 - (t + z) % 3, "AcquisitionTime": f"10000{t}"},
    "varying heart rate": lambda t, z: {"TriggerTime": 300 - 25 * ((t + z) % 3), "AcquisitionTime": f"10000{t}"},
    "cardiac phase": lambda t, z: {"NominalPercentageOfCardiacPhase": 30.0 * t},
    "b-value": lambda t, z: {"DiffusionBValue": 500.0 * t, "TemporalPositionIdentifier": 1},
    "b-value against time": lambda t, z: {"DiffusionBValue": 500.0 * t, "AcquisitionTime": f"10000{(t + z) % 3}"},
    "b-value jitter": lambda t, z: {"DiffusionBValue": (0, 50, 800)[t] + 5.0 * (z % 2)},
    "low b-values": lambda t, z: {"DiffusionBValue": 5.0 * t},
    "gradient": lambda t, z: {"DiffusionBValue": 1000.0 + z - t, "DiffusionGradientOrientation": [t / 2, 0.0, 0.0]},
    "Siemens": lambda t, z: {"raw": {0x190010: ("LO", "SIEMENS MR HEADER"), 0x19100C: ("IS", 50 * t or None)}},
    "GE": lambda t, z: {"raw": {0x430010: ("LO", "GEMS_PARM_01"), 0x431039: ("IS", [(0, 10**9 + 50, 100)[t], 8])}},
    "Philips": lambda t, z: {
        "syntax": uid.ImplicitVRLittleEndian,
        "raw": {0x20010010: ("LO", "Philips Imaging DD 001"), 0x20011003: ("FL", 400.0 * t)},
    },
    "inversion time": lambda t, z: {"InversionTime": 100 + 800 * t + z * t},
    "echo time": lambda t, z: {"EchoTime": 2.5 * (t + 1)},
    "time past midnight": lambda t, z: {"AcquisitionTime": f"{('2358', '2359', '0000')[t]}0{z}.5"},
    "PET": lambda t, z: {"FrameReferenceTime": 60_000 * t, "Modality": "PT"},
}


@pytest.mark.parametrize("name", FRAME_ATTRIBUTES)
def test_frame_order_prefers_attributes_to_instance_numbers(tmp_path, name):
    assert_volume(write_frames(tmp_path, FRAME_ATTRIBUTES[name]), VOXELS)


def test_diffusion_directions_preserve_consistent_acquisition_order(tmp_path):
    def get_attributes(t, z):
        return {"DiffusionBValue": (1000.0, 0.0, 1000.0)[t], "DiffusionGradientOrientation": [1 - t / 2, 0.0, 0.0]}

    assert_volume(write_frames(tmp_path, get_attributes, np.arange(18).reshape(6, 3).T), VOXELS)


def test_instance_numbers_break_ties_only_if_regular(tmp_path):
    regular_path = write_frames(tmp_path / "regular", lambda t, z: {}, np.arange(18).reshape(3, 6))
    assert_volume(regular_path, VOXELS, ("dicom-frame-order",))
    with pytest.raises(InputError, match="cannot be distinguished"):
        read_scan(write_frames(tmp_path / "shuffled", lambda t, z: {}), 1)


def test_disjoint_instance_number_ranges_may_alternate_direction(tmp_path):
    numbers = np.arange(18).reshape(3, 6)
    numbers[1] = numbers[1, ::-1]
    assert_volume(write_frames(tmp_path, lambda t, z: {}, numbers), VOXELS, ("dicom-frame-order",))


def test_trigger_jitter_does_not_order_frames(tmp_path):
    path = write_frames(tmp_path, lambda t, z: {"TriggerTime": 300 + (t + z) % 3}, np.arange(18).reshape(3, 6))
    assert_volume(path, VOXELS, ("dicom-frame-order",))


def test_positions_with_different_b_values_are_rejected(tmp_path):
    path = write_frames(tmp_path, lambda t, z: {"DiffusionBValue": 500.0 * (t + 1 if z == 2 else t)})
    with pytest.raises(InputError, match="same set of values for b-value"):
        read_scan(path, 1)


def write_cine_slice(directory, z, number=None, frames=VOXELS):
    number = number or 10 + z
    series = {"SeriesInstanceUID": f"1.2.{number}", "SeriesNumber": number, "SeriesDescription": f"cine_sax_b{z}"}
    return [write_image(directory, frames[t, z], 3 * z, TriggerTime=40 * t, **series) for t in range(3)]


@pytest.mark.parametrize("subdirectory", ["sax", "sax_{}"])
def test_single_slice_series_are_joined_into_one_scan(tmp_path, subdirectory):
    files = [write_cine_slice(tmp_path / subdirectory.format(z), z) for z in range(6)]
    (discovered_file,) = list_directory_contents(tmp_path).files
    assert discover_series(files[4][1], tmp_path) == discovered_file
    assert_volume(files[4][1], VOXELS)
    for path in files[2]:
        path.unlink()
    with pytest.raises(InputError, match="missing 1 of its slices"):
        read_scan(files[0][0], 1)


def test_repeated_slice_replaces_earlier_slice_which_becomes_separate_scan(tmp_path):
    earlier_files = write_cine_slice(tmp_path, 2, number=5, frames=VOXELS[::-1])
    files = [write_cine_slice(tmp_path, z) for z in range(6)]
    assert_volume(files[0][0], VOXELS)
    assert read_scan(earlier_files[0], 1).grid.size == (7, 5, 1)


@pytest.mark.parametrize("defect", ["missing image", "shifted slice"])
def test_unjoined_stack_parts_have_warning(tmp_path, defect):
    files = [write_cine_slice(tmp_path, z) for z in range(6)]
    if defect == "missing image":
        files[3][2].unlink()
    else:
        for dataset in map(pydicom.dcmread, files[3]):
            dataset.ImagePositionPatient = (get_position(9) + 2 * ROW).round(6).tolist()
            dataset.save_as(dataset.filename)
    scans = [read_scan(slice_files[0], 1) for slice_files in files]
    assert [scan.grid.size[2] for scan in scans] == [3, 3, 3, 1, 2, 2]
    assert all([code for code, _ in scan.warnings] == ["dicom-split"] for scan in scans)


SECOND_SERIES = {"SeriesInstanceUID": "1.2.4", "SeriesNumber": 4}


@pytest.mark.parametrize(
    "attributes",
    [{"ImageType": ["ORIGINAL", "PRIMARY", value]} for value in ("ADD", "M")] + [{"EchoNumbers": 1}, SECOND_SERIES],
)
@pytest.mark.parametrize("indices", [(3, 4, 5), (1, 3, 5), (5,)])
def test_stack_parts_are_joined(tmp_path, attributes, indices):
    write_stack(tmp_path, indices, **attributes)
    write_stack(tmp_path, set(range(6)) - set(indices))
    (path,) = list_scans(tmp_path)
    assert_volume(path, VOXELS[:1])


@pytest.mark.parametrize(
    "attributes",
    [
        {"ImageType": ["ORIGINAL", "PRIMARY", "P"]},
        {"EchoNumbers": 2},
        {"PatientID": "P2"},
        SECOND_SERIES | {"StudyInstanceUID": "1.3"},
        SECOND_SERIES | {"FrameOfReferenceUID": "1.9"},
        SECOND_SERIES | {"SeriesDescription": "t2_tse"},
        SECOND_SERIES | {"EchoTime": 90},
        SECOND_SERIES | {"SliceThickness": 5},
    ],
)
def test_adjacent_stacks_of_different_acquisitions_are_not_joined(tmp_path, attributes):
    write_stack(tmp_path, range(3), SeriesDescription="t1_tse")
    write_stack(tmp_path, range(3, 6), **{"SeriesDescription": "t1_tse"} | attributes)
    assert [read_scan(path).grid.size for path in list_scans(tmp_path)] == [(7, 5, 3)] * 2


def test_repeated_series_is_not_joined(tmp_path):
    first_files = write_stack(tmp_path)
    second_files = write_stack(tmp_path, frame=1, **SECOND_SERIES)
    assert_volume(first_files[0], VOXELS[:1])
    assert_volume(second_files[0], VOXELS[1:2])


def test_parts_with_different_spacing_are_separate_with_warning(tmp_path):
    first_files = write_stack(tmp_path, range(3))
    for z in range(3):
        write_image(tmp_path, VOXELS[1, z], 9 + 5 * z, ImageType=["ORIGINAL", "PRIMARY", "ADD"])
    assert_volume(first_files[0], VOXELS[:1, :3], ("dicom-split",))


def test_single_slice_uses_slice_thickness_or_warns(tmp_path):
    assert_volume(write_image(tmp_path / "a", VOXELS[0, 0], SliceThickness=3), VOXELS[:1, :1])
    scan_without_thickness = read_scan(write_image(tmp_path / "b", VOXELS[0, 0], SliceThickness=None))
    assert [code for code, _ in scan_without_thickness.warnings] == ["dicom-thickness"]


def test_rounded_geometry_forms_one_stack(tmp_path):
    for t, z in np.ndindex(2, 6):
        decimals = 2 if (t + z) % 2 else 8
        path = write_image(
            tmp_path,
            VOXELS[t, z],
            ImagePositionPatient=get_position(0.625 * z, decimals - 1),
            ImageOrientationPatient=np.round([*ROW, *COLUMN], decimals).tolist(),
            TriggerTime=40 * t,
        )
    scan = read_scan(path, 2)
    assert np.array_equal(scan.voxels, VOXELS[1]) and scan.grid.spacing[2] == pytest.approx(0.625, abs=0.02)


@pytest.mark.parametrize("value", [b"0.0 ", b"-3.0", b"n/a ", b"NaN ", b"    "])
def test_invalid_optional_attributes_are_ignored(tmp_path, value):
    keywords = "SpacingBetweenSlices", "SliceThickness", "TriggerTime", "EchoTime"
    files = write_stack(tmp_path, **dict.fromkeys(keywords, "7.25"))
    for path in files:
        path.write_bytes(path.read_bytes().replace(b"DS\4\0007.25", b"DS\4\0" + value))
    assert_volume(files[0], VOXELS[:1])


def test_invalid_rescale_slope_is_ignored_only_in_mr(tmp_path):
    mr_files, ct_files = (write_stack(tmp_path / name, Modality=name, RescaleSlope="7.25") for name in ("MR", "CT"))
    for path in (*mr_files, *ct_files):
        path.write_bytes(path.read_bytes().replace(b"DS\4\0007.25", b"DS\4\0n/a "))
    assert_volume(mr_files[0], VOXELS[:1])
    with pytest.raises(InputError, match="RescaleSlope is 'n/a'"):
        read_scan(ct_files[0])


def test_vendor_files_are_skipped_and_slice_without_pixel_data_is_rejected(tmp_path):
    files = write_stack(tmp_path)
    classes = uid.MediaStorageDirectoryStorage, "1.3.46.670589.11.0.0.12.2", uid.RawDataStorage
    vendor_paths = [write_image(tmp_path, VOXELS[0, 0], SOPClassUID=name, PixelData=None) for name in classes]
    assert_volume(files[0], VOXELS[:1])
    (note,) = create_skipped_file_findings([list_directory_contents(tmp_path)])
    assert "vendor files" in note.message and all(path.name in note.message for path in vendor_paths)
    truncated_path = write_image(tmp_path, VOXELS[0, 0], 18, PixelData=None)
    with pytest.raises(InputError, match=f"{truncated_path.name} cannot be read"):
        read_scan(files[0])


@pytest.mark.parametrize(
    ("attributes", "expected"),
    [
        ({"ImageType": ["ORIGINAL", "PRIMARY", "M", "MOSAIC"]}, "mosaics.*dcm2niix"),
        ({"SamplesPerPixel": 3, "PhotometricInterpretation": "RGB"}, "color.*grayscale"),
        ({"NumberOfFrames": 6}, "multi-frame.*NRRD"),
    ],
)
def test_unsupported_image_error_names_cause_and_remedy(tmp_path, attributes, expected):
    path = write_image(tmp_path, VOXELS[0], **attributes)
    with pytest.raises(InputError, match=expected) as error:
        read_scan(path)
    (note,) = create_skipped_file_findings([list_directory_contents(tmp_path)])
    assert note.code == "dicom-unsupported" and note.message.endswith(str(error.value).split(". ")[-1])


SYNTAXES = uid.ImplicitVRLittleEndian, uid.ExplicitVRBigEndian, uid.DeflatedExplicitVRLittleEndian, uid.RLELossless


@pytest.mark.parametrize("syntax", SYNTAXES, ids=lambda syntax: syntax.keyword)
def test_monochrome1_is_rescaled_and_not_inverted(tmp_path, syntax):
    attributes = {"PhotometricInterpretation": "MONOCHROME1", "RescaleIntercept": -1024, "RescaleSlope": 2}
    files = write_stack(tmp_path, syntax=syntax, SOPClassUID=uid.CTImageStorage, Modality="CT", **attributes)
    assert_volume(files[0], 2 * VOXELS[:1].astype(int) - 1024)
    assert read_scan(files[0]).modality == "CT"


def test_export_preserves_modality(tmp_path):
    path = write_stack(tmp_path / "scan", SOPClassUID=uid.CTImageStorage, Modality="CT")[0]
    export_dataset(
        cases.Dataset((cases.Case("a", path, None, "a", cases.Role.UNLABELED),)), tmp_path / "out", lambda _: None
    )
    assert [case.options.modality for case in load_dataset(tmp_path / "out" / "dataset.yaml").cases] == ["ct"]


def test_bits_above_bits_stored_are_cleared_and_the_sign_is_extended(tmp_path):
    path = write_image(tmp_path, np.array([[0x8005, 0x0FFF, 0x0800]]), PixelRepresentation=1)
    assert read_scan(path).voxels.ravel().tolist() == [5, -1, -2048]


@pytest.mark.parametrize("syntax", SYNTAXES, ids=lambda syntax: syntax.keyword)
def test_enhanced_file_has_per_frame_geometry_time_and_rescaling(tmp_path, syntax):
    frames = [
        (
            VOXELS[t, z],
            3 * z,
            {
                "FrameContent": {"TemporalPositionIndex": t + 1, "StackID": str(z // 3)},
                "PixelValueTransformation": {"RescaleSlope": 0.5 + z, "RescaleIntercept": -t},
            },
        )
        for t, z in np.ndindex(3, 6)
    ]
    expected = VOXELS * (0.5 + np.arange(6))[:, None, None] - np.arange(3)[:, None, None, None]
    assert_volume(write_enhanced(tmp_path, frames, syntax=syntax), expected)


ENHANCED_GROUPS = {
    "legacy converted": lambda t: {"UnassignedPerFrameConvertedAttributes": {"FrameReferenceTime": 1000 * t}},
    "diffusion": lambda t: {
        "MRDiffusion": {
            "DiffusionBValue": 1000.0,
            "DiffusionGradientDirectionSequence": [create_item(DiffusionGradientOrientation=[t / 2, 0.0, 0.0])],
        }
    },
    "component": lambda t: {"MRImageFrameType": {"ComplexImageComponent": ("MAGNITUDE", "PHASE", "IMAGINARY")[t]}},
    "dimension index": lambda t: {"FrameContent": {"DimensionIndexValues": [1, t + 1]}},
}


@pytest.mark.parametrize("name", ENHANCED_GROUPS)
def test_enhanced_frames_are_ordered_by_functional_groups(tmp_path, name):
    frames = [(VOXELS[t, z], 3 * z, ENHANCED_GROUPS[name](t)) for t, z in np.ndindex(3, 6)]
    assert_volume(write_enhanced(tmp_path, frames), VOXELS)


def test_enhanced_file_with_several_grids_yields_largest_stack_with_warning(tmp_path):
    frames = [(VOXELS[0, z], 3 * z, {"FrameContent": {"StackID": "1"}}) for z in range(6)]
    frames += [(VOXELS[1, z], 40 + 7 * z, {"FrameContent": {"StackID": "2"}}) for z in range(3)]
    assert_volume(write_enhanced(tmp_path, frames), VOXELS[:1], ("dicom-stacks",))


def test_coplanar_stacks_in_one_file_are_not_frames(tmp_path):
    def get_groups(stack_index, z):
        position = (get_position(3 * z) + 50 * stack_index * ROW).round(6).tolist()
        return {"FrameContent": {"StackID": str(stack_index)}, "PlanePosition": {"ImagePositionPatient": position}}

    frames = [(VOXELS[index, z], 0, get_groups(index, z)) for index, z in np.ndindex(2, 6)]
    scan = read_scan(write_enhanced(tmp_path, frames))
    stack_index = round((scan.grid.origin - ORIGIN) @ ROW / 50)
    assert np.array_equal(scan.voxels, VOXELS[stack_index]) and [code for code, _ in scan.warnings] == ["dicom-stacks"]


def test_multi_directory_stack_preserves_omitted_stack_warning(tmp_path):
    coronal_plane = {"PlaneOrientation": {"ImageOrientationPatient": [1, 0, 0, 0, 0, -1]}}
    for z in range(6):
        frames = [(VOXELS[t, z], 3 * z, {"FrameContent": {"TemporalPositionIndex": t + 1}}) for t in range(3)]
        if z == 4:
            frames.insert(0, (VOXELS[0, 0], 0, coronal_plane))
        path = write_enhanced(tmp_path / str(z), frames, SeriesInstanceUID=f"1.2.{z}")
    assert_volume(path, VOXELS, ("dicom-stacks",))


def create_rescaling(slope, intercept, group="PixelValueTransformation"):
    return {group: {"RescaleSlope": slope, "RescaleIntercept": intercept}}


def create_mapping(slope):
    return {"RealWorldValueMapping": {"RealWorldValueSlope": slope, "RealWorldValueIntercept": 0.0}}


SLOPES = 0.5 + np.arange(6)
HOUNSFIELD_UNITS = VOXELS[:1].astype(int) - 1024
ACTIVITY = VOXELS[:1] * SLOPES[:, None, None]
# The storage class, modality, shared groups, a function from slope to per-frame groups, and the expected values.
RESCALINGS = {
    "CT": (uid.EnhancedCTImageStorage, "CT", create_rescaling(1, -1024), create_mapping, HOUNSFIELD_UNITS),
    "CT in stored units": (uid.EnhancedCTImageStorage, "CT", create_rescaling(1, 0), create_mapping, VOXELS[:1]),
    "legacy CT": (
        uid.LegacyConvertedEnhancedCTImageStorage,
        "CT",
        create_rescaling(1, -1024, "UnassignedSharedConvertedAttributes"),
        lambda _: {},
        HOUNSFIELD_UNITS,
    ),
    "PET": (uid.EnhancedPETImageStorage, "PT", create_mapping(9.0), lambda slope: create_rescaling(slope, 0), ACTIVITY),
    "PET mapping": (uid.EnhancedPETImageStorage, "PT", create_rescaling(1, 0), create_mapping, ACTIVITY),
    "legacy PET": (
        uid.LegacyConvertedEnhancedPETImageStorage,
        "PT",
        {"UnassignedSharedConvertedAttributes": {"NumberOfSlices": 6}},
        lambda slope: create_rescaling(slope, 0, "UnassignedPerFrameConvertedAttributes"),
        ACTIVITY,
    ),
}


@pytest.mark.parametrize("name", RESCALINGS)
def test_multi_frame_classes_are_rescaled_by_shared_or_per_frame_groups(tmp_path, name):
    storage_class, modality, shared_groups, get_groups, expected = RESCALINGS[name]
    frames = [(VOXELS[0, z], 3 * z, get_groups(float(SLOPES[z]))) for z in range(6)]
    path = write_enhanced(tmp_path, frames, shared_groups, SOPClassUID=storage_class, Modality=modality)
    assert_volume(path, expected)
    assert read_header(path, "image").modality == modality


def test_sequential_dimension_index_defers_to_source_instance_numbers(tmp_path):
    def get_groups(t, z):
        return {
            "FrameContent": {"DimensionIndexValues": 3 * z + (t + z) % 3 + 1},
            "UnassignedPerFrameConvertedAttributes": {"InstanceNumber": 6 * t + z + 1},
        }

    frames = [(VOXELS[t, z], 3 * z, get_groups(t, z)) for t, z in np.ndindex(3, 6)]
    path = write_enhanced(tmp_path, frames, SOPClassUID=uid.LegacyConvertedEnhancedMRImageStorage)
    assert_volume(path, VOXELS, ("dicom-frame-order",))


def test_concatenation_requires_all_files(tmp_path):
    def write_part(number):
        frames = [(VOXELS[0, z], 3 * z, {}) for z in range(3 * number - 3, 3 * number)]
        return write_enhanced(tmp_path, frames, InConcatenationNumber=number, InConcatenationTotalNumber=2)

    with pytest.raises(InputError, match="incomplete: its InConcatenationTotalNumber is 2"):
        read_scan(write_part(1))
    assert_volume(write_part(2), VOXELS[:1])


@pytest.mark.parametrize(
    ("indices", "attributes", "expected"),
    [
        (range(2, 6), {}, "InstanceNumber starts at 3"),
        (range(4), {"ImagesInAcquisition": 6}, "ImagesInAcquisition is 6, but it has 4"),
        (range(4), {"NumberOfSlices": 6}, "NumberOfSlices is 6, but it has 4"),
        (range(6), {"NumberOfTemporalPositions": 3}, "NumberOfTemporalPositions is 3, but it has 1"),
    ],
)
def test_incomplete_series_is_detected_from_attributes(tmp_path, indices, attributes, expected):
    ((code, message),) = read_scan(write_stack(tmp_path, indices, **attributes)[0]).warnings
    assert code == "dicom-incomplete" and expected in message


def test_echoes_with_shared_numbering_are_complete(tmp_path):
    for echo, z in np.ndindex(2, 6):
        attributes = {"EchoNumbers": echo + 1, "InstanceNumber": 6 * echo + z + 1, "ImagesInAcquisition": 12}
        path = write_image(tmp_path, VOXELS[echo, z], 3 * z, **attributes)
    assert_volume(path, VOXELS[1:2])


def compress_with_gdcm(pixels, path, compressor):
    writer = sitk.ImageFileWriter()
    writer.SetFileName(str(path))
    writer.UseCompressionOn()
    writer.SetCompressor(compressor)
    writer.Execute(sitk.GetImageFromArray(pixels))
    dataset = pydicom.dcmread(path)
    path.unlink()
    return dataset.file_meta.TransferSyntaxUID, next(generate_frames(dataset.PixelData))


@pytest.mark.parametrize("compressor", ["JPEG", "JPEG2000"])
def test_compressed_image_is_not_inverted_and_must_match_declared_size(tmp_path, compressor):
    pixels = np.tile(VOXELS[0, 0], (8, 8))
    syntax, codestream = compress_with_gdcm(pixels, tmp_path / "source.dcm", compressor)
    attributes = {"syntax": syntax, "PixelData": encapsulate([codestream]), "BitsStored": 16, "HighBit": 15}
    path = write_image(tmp_path, pixels, PhotometricInterpretation="MONOCHROME1", **attributes)
    assert np.array_equal(read_scan(path).voxels[0], pixels)
    with pytest.raises(InputError, match=r"\(56, 1200\), but its compressed image is \(56, 40\)"):
        read_scan(write_image(tmp_path, pixels, Rows=1200, **attributes))
    path.write_bytes(path.read_bytes()[:-100])
    with pytest.raises(InputError, match=f"{path.name} cannot be read"):
        read_header(path, "image")


def test_decoding_on_windows_uses_thread_locale_and_restores_utf8(tmp_path, monkeypatch):
    pixels = np.tile(VOXELS[0, 0], (8, 8))
    syntax, codestream = compress_with_gdcm(pixels, tmp_path / "source.dcm", "JPEG")
    path = write_image(tmp_path, pixels, syntax=syntax, PixelData=encapsulate([codestream]), BitsStored=16, HighBit=15)
    runtime = Mock(spec=["configure", "set_locale", "read_image"])
    global_mode = 2
    runtime.configure.return_value = global_mode
    runtime.read_image.side_effect = sitk.ReadImage
    libraries = SimpleNamespace(ucrtbase=SimpleNamespace(_configthreadlocale=runtime.configure))
    monkeypatch.setattr(itk_locale, "sys", SimpleNamespace(platform="win32"))
    monkeypatch.setattr(itk_locale, "ctypes", SimpleNamespace(cdll=libraries))
    monkeypatch.setattr(locale, "setlocale", runtime.set_locale)
    monkeypatch.setattr(sitk, "ReadImage", runtime.read_image)
    assert np.array_equal(read_scan(path).voxels[0], pixels)
    assert runtime.mock_calls == [
        call.configure(1),
        call.read_image(ANY, imageIO="GDCMImageIO"),
        call.configure(global_mode),
        call.set_locale(locale.LC_CTYPE, ".UTF-8"),
    ]


@pytest.mark.parametrize("syntax", [uid.ExplicitVRLittleEndian, uid.DeflatedExplicitVRLittleEndian, uid.JPEG2000])
@pytest.mark.parametrize(("image_size", "frame_count"), [(40_000, 1), (1200, 1200), (4000, 40), (7, 2_000_000_000)])
def test_small_file_with_huge_declared_size_is_rejected_in_bounded_memory(tmp_path, syntax, image_size, frame_count):
    frames = [(VOXELS[0, 0], 3 * z, {}) for z in range(frame_count if frame_count <= 40 else 1)]
    attributes = {"PixelData": encapsulate([bytes(64)] * len(frames))} if syntax.is_compressed else {}
    path = write_enhanced(
        tmp_path, frames, syntax=syntax, Rows=image_size, Columns=image_size, NumberOfFrames=frame_count, **attributes
    )
    tracemalloc.start()
    try:
        with pytest.raises(InputError, match=f"{path.name}.*declares"):
            read_scan(path)
        assert tracemalloc.get_traced_memory()[1] < 20 << 20
    finally:
        tracemalloc.stop()
    assert any(path.name in finding.message for finding in api.check(tmp_path).errors)
