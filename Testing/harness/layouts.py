"""Writers of small datasets in the nnU-Net, MONAI Label and one-mask-per-class directory layouts."""

import json

import numpy as np

from support import create_box_labels, create_noise, save_image


def write_json(path, content):
    path.parent.mkdir(parents=True, exist_ok=True)
    path.write_text(json.dumps(content), encoding="utf-8")


def create_partial_label():
    """Return the box labels, with value 3 in a region that intersects the second box and covers no entire slice."""
    voxels = create_box_labels()
    voxels[3:, 6:, 4:] = 3
    return voxels


def save_nnunet_dataset(root_directory, **overrides):
    for seed, name in enumerate("ab"):
        save_image(create_noise(seed), root_directory / "imagesTr" / f"{name}_0000.nii.gz")
        save_image(create_partial_label(), root_directory / "labelsTr" / f"{name}.nii.gz")
    labels = {"background": 0, "liver": 1, "spleen": 2, "ignore": 3}
    description = {"channel_names": {"0": "CT"}, "labels": labels, "file_ending": ".nii.gz"}
    write_json(root_directory / "dataset.json", description | overrides)
    return root_directory


def save_datastore(root_directory):
    """Write a MONAI Label datastore. Scans a and b number their classes differently, and c has only a prediction."""
    objects = {}
    for seed, name in enumerate("abc"):
        save_image(create_noise(seed), root_directory / f"{name}.nii.gz")
        save_image(create_box_labels(2, 2), root_directory / "labels" / "original" / f"{name}.nii.gz")
    save_image(create_box_labels(1, 1), root_directory / "labels" / "version_1" / "a.nii.gz")
    for name, voxels, class_names in (
        ("a", create_box_labels(1, 2), ("liver", "spleen")),
        ("b", create_box_labels(2, 1), ("spleen", "liver")),
    ):
        save_image(voxels, root_directory / "labels" / "final" / f"{name}.nii.gz")
        label_info = [{"name": class_name, "idx": index} for index, class_name in enumerate(class_names, 1)]
        objects[name] = {"labels": {"final": {"ext": ".nii.gz", "info": {"label_info": label_info}}}}
    write_json(root_directory / "datastore_v2.json", {"labels_dir": "labels", "objects": objects})
    return root_directory


def save_masks(directory, voxels, names):
    for value, name in enumerate(names, 1):
        save_image((voxels == value).astype(np.uint8), directory / f"{name}.nii.gz")
    return directory
