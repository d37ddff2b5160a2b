"""NRRD spaces, units, encodings and time axes."""

import bz2
import gzip

import numpy as np
import pytest
import SimpleITK as sitk

from dcclnet_core import api
from dcclnet_core.errors import InputError
from dcclnet_core.io.formats.nrrd_header import NrrdHeader
from dcclnet_core.io.image_reader import read_header, read_scan, read_volume
from dcclnet_core.io.label_reader import read_labels
from dcclnet_core.io.label_writer import write_labels
from dcclnet_core.schemas.label_classes import LabelClass

from support import OBLIQUE_DIRECTION, create_box_labels, create_noise, resample_to_reference, save_image

CLASSES = [LabelClass(1), LabelClass(2)]
AFFINE = np.column_stack([np.reshape(OBLIQUE_DIRECTION, (3, 3)) * (0.8, 1.1, 3.0), (-12.5, 30.25, 7.0)])
ENCODERS = {"raw": bytes, "gzip": gzip.compress, "bzip2": bz2.compress}
CINE_VOXELS = np.stack([create_noise(0), create_noise(1)])


def format_vectors(vectors):
    return " ".join(f"({','.join(map(repr, vector))})" for vector in np.asarray(vectors).tolist())


def create_geometry(space="LPS", factors=(1, 1, 1)):
    stored_affine = np.diag(factors) @ AFFINE
    return {
        "space": space,
        "space directions": format_vectors(stored_affine.T[:3]),
        "space origin": format_vectors(stored_affine.T[3:]),
    }


def save_nrrd(path, voxels, fields, encoding="raw", endian="little"):
    sizes = " ".join(map(str, voxels.shape[::-1]))
    fields = {
        "type": "short",
        "dimension": voxels.ndim,
        "sizes": sizes,
        "endian": endian,
        "encoding": encoding,
    } | fields
    content = ENCODERS[encoding](voxels.astype("<i2" if endian == "little" else ">i2").tobytes())
    if path.suffix == ".nhdr":
        path.with_suffix(".raw").write_bytes(b"preamble\n" + content)
        fields |= {"line skip": 1, "data file": path.with_suffix(".raw").name}
        content = b""
    header = "NRRD0005\n" + "".join(f"{name}: {value}\n" for name, value in fields.items())
    path.write_bytes(header.encode() + b"\n" + content)
    return path


def get_affine(grid):
    return np.column_stack([grid.direction_matrix * grid.spacing, grid.origin])


def write_result(scan_path, name):
    header = read_header(scan_path, "image")
    result_path = scan_path.with_name(name)
    write_labels(
        result_path,
        np.stack([create_box_labels()] * header.frame_count),
        CLASSES,
        header.grid,
        scan_path,
        is_draft=True,
    )
    return result_path


def assert_same_stored_geometry(first_path, second_path):
    first_header, second_header = map(NrrdHeader.from_file, (first_path, second_path))
    for field in ("spacedirections", "spaceorigin"):
        np.testing.assert_allclose(first_header.parse_vectors(field), second_header.parse_vectors(field), atol=1e-9)
    assert first_header.parse_strings("spaceunits") == second_header.parse_strings("spaceunits")


@pytest.mark.parametrize("extension", [".nrrd", ".nhdr"])
@pytest.mark.parametrize(
    ("space", "signs"),
    [
        ("left-anterior-superior", (1, -1, 1)),
        ("LAS", (1, -1, 1)),
        ("Right-Anterior-Superior", (-1, -1, 1)),
        ("left-posterior-superior", (1, 1, 1)),
        ("scanner-xyz", (1, 1, 1)),
        ("3D-left-handed", (1, 1, 1)),
    ],
)
def test_named_space_is_converted_to_lps(tmp_path, space, signs, extension):
    path = save_nrrd(tmp_path / f"scan{extension}", create_noise(0), create_geometry(space, signs))
    scan = read_scan(path)
    assert get_affine(scan.grid) == pytest.approx(AFFINE)
    assert np.array_equal(scan.voxels, create_noise(0))
    result_path = write_result(path, f"result{extension}")
    assert_same_stored_geometry(result_path, path)
    assert np.array_equal(resample_to_reference(sitk.ReadImage(result_path), sitk.ReadImage(path)), create_box_labels())
    assert get_affine(read_labels(write_result(path, "result.seg.nrrd")).grid) == pytest.approx(AFFINE)


@pytest.mark.parametrize(("space", "signs"), [("RAST", (-1, -1, 1)), ("LAST", (1, -1, 1)), ("LPST", (1, 1, 1))])
def test_space_with_time_is_converted_to_lps(tmp_path, space, signs):
    stored_affine = np.column_stack([(np.diag(signs) @ AFFINE).T, np.zeros(4)])
    fields = {
        "space": space,
        "space directions": format_vectors([*stored_affine[:3], (0, 0, 0, 40)]),
        "space origin": format_vectors(stored_affine[3:]),
        "kinds": "space space space time",
    }
    path = save_nrrd(tmp_path / "cine.nrrd", CINE_VOXELS, fields)
    scan = read_scan(path, 2)
    assert get_affine(scan.grid) == pytest.approx(AFFINE)
    assert scan.grid.has_stored_direction and np.array_equal(scan.voxels, create_noise(1))
    assert_same_stored_geometry(write_result(path, "result.nrrd"), path)


@pytest.mark.parametrize(
    ("units", "factors"),
    [
        (["microns"] * 3, [1000] * 3),
        (["µm", "um", "Micrometre"], [1000] * 3),
        (["cm"] * 3, [0.1] * 3),
        (["m", "mm", "nm"], [0.001, 1, 1e6]),
    ],
)
@pytest.mark.parametrize("name", ["result.nrrd", "result.nhdr", "result.seg.nrrd"])
def test_space_units_are_converted_and_preserved_in_results(tmp_path, units, factors, name):
    fields = create_geometry(factors=factors) | {"space units": " ".join(f'"{unit}"' for unit in units)}
    path = save_nrrd(tmp_path / "scan.nrrd", create_noise(0), fields)
    assert get_affine(read_scan(path).grid) == pytest.approx(AFFINE)
    result_path = write_result(path, name)
    assert_same_stored_geometry(result_path, path)
    assert get_affine(read_labels(result_path).grid) == pytest.approx(AFFINE)


@pytest.mark.parametrize("voxels", [create_noise(0)[0], create_noise(0), CINE_VOXELS], ids=["2D", "3D", "4D"])
def test_axis_units_scale_spacings(tmp_path, voxels):
    fields = {"spacings": ["80", "110", "300", "40"], "units": ['"um"', '"um"', '"um"', '"ms"']}
    path = save_nrrd(tmp_path / "scan.nrrd", voxels, {key: " ".join(row[: voxels.ndim]) for key, row in fields.items()})
    header = read_header(path, "image")
    assert header.grid.spacing == pytest.approx((0.08, 0.11, 0.3 if voxels.ndim > 2 else 1))
    write_labels(tmp_path / "result.nrrd", (voxels > 500).astype(np.uint8), CLASSES, header.grid, path)
    assert sitk.ReadImage(tmp_path / "result.nrrd").GetSpacing() == sitk.ReadImage(path).GetSpacing()


def test_unknown_unit_warns_and_units_key_value_pair_is_ignored(tmp_path):
    path = save_nrrd(
        tmp_path / "scan.nrrd", create_noise(0), create_geometry() | {"space units": '"pixel" "pixel" "pixel"'}
    )
    assert [code for code, _ in read_scan(path).warnings] == ["unknown-units"]
    path.write_bytes(path.read_bytes().replace(b'space units: "pixel" "pixel" "pixel"', b'space units:="m" "m" "m"'))
    assert get_affine(read_scan(path).grid) == pytest.approx(AFFINE)


def test_volumes_are_measured_in_converted_units(tmp_path):
    fields = create_geometry(factors=[1000] * 3) | {"space units": '"microns" "microns" "microns"'}
    volumes = api.measure(save_nrrd(tmp_path / "label.nrrd", create_box_labels(1, 0), fields))
    assert volumes.cases[0].volumes_ml == pytest.approx({"Label 1": 48 * 0.8 * 1.1 * 3 / 1000})


def test_label_without_units_is_resampled_to_scan(tmp_path):
    fields = create_geometry(factors=[1000] * 3)
    path = save_nrrd(tmp_path / "scan.nrrd", create_noise(0), fields | {"space units": '"um" "um" "um"'})
    cropped_label = sitk.ReadImage(save_nrrd(tmp_path / "uncropped.nrrd", create_box_labels(), fields))[1:13, 2:, 1:]
    resampled = read_labels(save_image(cropped_label, tmp_path / "label.nrrd")).resample_to_grid(
        read_scan(path).grid, path
    )
    assert np.array_equal(resampled.voxels, create_box_labels())


@pytest.mark.parametrize("extension", [".nrrd", ".nhdr"])
@pytest.mark.parametrize("endian", ["little", "big"])
def test_bzip2_is_read(tmp_path, extension, endian):
    scan = read_scan(save_nrrd(tmp_path / f"scan{extension}", create_noise(0), create_geometry(), "bzip2", endian))
    assert np.array_equal(scan.voxels, create_noise(0)) and get_affine(scan.grid) == pytest.approx(AFFINE)


@pytest.mark.parametrize("axis", [0, 3])
@pytest.mark.parametrize(("kind", "encoding"), [("time", "raw"), ("time", "gzip"), ("list", "bzip2")])
@pytest.mark.parametrize("extension", [".nrrd", ".nhdr"])
def test_time_or_list_axis_is_read_as_frames(tmp_path, axis, kind, encoding, extension):
    fields = create_geometry("LAS", (1, -1, 1))
    for name, spatial_entries, non_spatial_entry in (
        ("kinds", "space " * 3, kind),
        ("space directions", fields["space directions"], "none"),
    ):
        fields[name] = f"{spatial_entries} {non_spatial_entry}" if axis else f"{non_spatial_entry} {spatial_entries}"
    path = save_nrrd(tmp_path / f"cine{extension}", np.moveaxis(CINE_VOXELS, 0, 3 - axis), fields, encoding)
    scan = read_scan(path, 2)
    assert np.array_equal(scan.voxels, create_noise(1)) and get_affine(scan.grid) == pytest.approx(AFFINE)
    assert np.array_equal(read_volume(write_result(path, "result.nrrd"), "label", 2).voxels, create_box_labels())


def test_nan_vector_marks_a_non_spatial_axis(tmp_path):
    fields = create_geometry("LAS", (1, -1, 1)) | {"kinds": "list domain domain domain"}
    fields["space directions"] = "(NaN,NaN,NaN) " + fields["space directions"]
    scan = read_scan(save_nrrd(tmp_path / "cine.nrrd", np.moveaxis(CINE_VOXELS, 0, -1), fields), 2)
    assert get_affine(scan.grid) == pytest.approx(AFFINE)


def test_leading_time_axis_without_space_is_not_read_as_x(tmp_path):
    fields = {"kinds": "time domain domain domain", "spacings": "40 0.8 1.1 3"}
    scan = read_scan(save_nrrd(tmp_path / "cine.nrrd", np.moveaxis(CINE_VOXELS, 0, -1), fields), 2)
    assert np.array_equal(scan.voxels, create_noise(1)) and scan.grid.spacing == (0.8, 1.1, 3)


@pytest.mark.parametrize(
    ("fields", "expected_message"),
    [
        ({"type": "quaternion"}, "header is invalid.*quaternion"),
        ({"space": "LPS", "spacings": "1 2 3"}, "both `space` and `spacings`"),
        ({"space": "LPS", "space directions": "(1,0,0) (2,0,0) (0,0,1)"}, "do not span"),
        ({"space": "LPS", "space directions": "(1,0,0) (0,1,0) none", "kinds": "space space list"}, "do not match"),
        ({"data file": "absent.raw"}, r"data file .*absent\.raw does not exist"),
    ],
)
def test_invalid_header_error_names_cause(tmp_path, fields, expected_message):
    with pytest.raises(InputError, match=f"scan.nrrd cannot be read.*{expected_message}"):
        read_scan(save_nrrd(tmp_path / "scan.nrrd", create_noise(0), fields))
