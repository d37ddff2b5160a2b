"""Conversion of MetaImage's `DistanceUnits` to millimeters."""

import numpy as np
import pytest
import SimpleITK as sitk

from dcclnet_core.io.image_reader import read_scan
from dcclnet_core.io.label_reader import read_labels
from dcclnet_core.io.label_writer import write_labels
from dcclnet_core.schemas.label_classes import LabelClass

from support import create_box_labels, create_image, create_noise, resample_to_reference, save_image


@pytest.mark.parametrize("extension", [".mha", ".mhd", ".seg.nrrd"])
@pytest.mark.parametrize(("unit", "factor"), [("um", 1e-3), ("cm", 10), ("mm", 1), ("?", 1)])
def test_distance_units_are_converted_and_results_overlay_the_scan(tmp_path, unit, factor, extension):
    image = create_image(create_noise(0))
    path = save_image(image, tmp_path / "scan.mha")
    result_path = tmp_path / f"result{extension}"
    path.write_bytes(path.read_bytes().replace(b"DimSize", f"DistanceUnits = {unit}\nDimSize".encode(), 1))
    scan = read_scan(path)
    assert scan.grid.spacing == pytest.approx(np.multiply(image.GetSpacing(), factor)) and not scan.warnings
    write_labels(result_path, create_box_labels(), [LabelClass(1), LabelClass(2)], scan.grid, path, is_draft=True)
    assert np.array_equal(resample_to_reference(sitk.ReadImage(result_path), image), create_box_labels())
    assert read_labels(result_path).grid.affine == pytest.approx(scan.grid.affine)
