import numpy as np
import pytest
from PIL import Image

from dcclnet_core.data.synthetic import PHANTOM_CLASSES

from support import create_image, save_image


def test_preview_shows_each_class_in_its_color(trained_run):
    pixels = np.asarray(Image.open(trained_run.model.with_name("preview.png"))) / 255
    tints = pixels - pixels.mean(axis=2, keepdims=True)
    for label_class in PHANTOM_CLASSES:
        assert (
            np.abs(tints - 0.6 * (label_class.color - np.mean(label_class.color))).max(axis=2) < 0.02
        ).sum() > 100, label_class.name


@pytest.mark.parametrize("row_direction", [1, -1])
def test_coronal_preview_is_upright_with_correct_aspect_ratio(train_tiny_model, tmp_path, row_direction):
    voxels = np.zeros((4, 20, 10), np.int16)
    voxels[:, 15:] = 100  # the superior end is bright
    coronal_geometry = {"spacing": (1, 1, 5), "direction": (1, 0, 0, 0, 0, 1, 0, row_direction, 0)}
    save_image(create_image(voxels[:, ::row_direction], **coronal_geometry), tmp_path / "data" / "a.nrrd")
    save_image(
        create_image((voxels[:, ::row_direction] > 0).astype(np.uint8), **coronal_geometry),
        tmp_path / "data" / "a_gt.nrrd",
    )
    preview = Image.open(train_tiny_model(data=tmp_path / "data", steps=1).model.with_name("preview.png"))
    brightness = np.asarray(preview).mean(axis=(1, 2))
    assert preview.size == (128, 256) and brightness[:50].min() > brightness[-50:].max()
