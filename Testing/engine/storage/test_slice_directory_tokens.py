"""The change token of a DICOM stack that is stored as one directory per slice covers every slice."""

from dcclnet_core.data.discovery.loader import load_dataset
from dcclnet_core.storage.change_detection.input_files import ChangeTokenCalculator

from support import create_image, create_noise, save_dicom


def test_change_token_detects_edit_in_sibling_slice_directory(tmp_path):
    paths = []
    for index, path in enumerate(save_dicom(create_image(create_noise(0, (4, 12, 16))), tmp_path / "staging")):
        directory = tmp_path / "study" / f"slice{index}"
        directory.mkdir(parents=True)
        paths.append(path.rename(directory / "image.dcm"))
    (case,) = load_dataset(tmp_path / "study").cases
    token = ChangeTokenCalculator().compute_token(case)
    assert ChangeTokenCalculator().compute_token(case) == token
    sibling = next(path for path in paths if path != case.image_path)
    sibling.write_bytes(sibling.read_bytes() + b"\0\0")
    assert ChangeTokenCalculator().compute_token(case) != token
