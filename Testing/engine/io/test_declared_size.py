"""A file is rejected if it holds fewer voxels than its header declares, and is read otherwise."""

import bz2
import gzip
import zlib
from unittest.mock import Mock

import h5py
import nibabel
import numpy as np
import pytest
import SimpleITK as sitk

from dcclnet_core.errors import EngineError, InputError
from dcclnet_core.io.formats import voxel_stream
from dcclnet_core.io.image_reader import read_header, read_scan, read_volume

from support import create_box_labels, create_noise, save_image

ENCODERS = {"raw": bytes, "gzip": gzip.compress, "zlib": zlib.compress, "bzip2": bz2.compress}
LAYOUTS = [
    (".nii", "raw"),
    (".nii.gz", "gzip"),
    *((extension, encoding) for extension in (".nrrd", ".nhdr") for encoding in ("raw", "gzip", "bzip2")),
    *((extension, encoding) for extension in (".mha", ".mhd") for encoding in ("raw", "zlib")),
]


def save_with_declared_shape(path, voxels, shape, encoding, retained_fraction=1.0):
    """Save int16 `voxels` under a header that declares `shape`, and truncate the encoded stream."""
    sizes = " ".join(map(str, shape[::-1]))
    content = voxels.astype("<i2").tobytes()
    header = ""
    data_path = path.with_suffix(".raw") if path.suffix in (".nhdr", ".mhd") else None
    if ".nii" in path.name:
        nifti = nibabel.Nifti1Header()
        nifti.set_data_dtype("<i2")
        nifti.set_data_shape(shape[::-1])
        nifti.set_data_offset(352)
        content = nifti.binaryblock + bytes(4) + content
    elif path.suffix in (".nrrd", ".nhdr"):
        header = f"NRRD0004\ntype: short\ndimension: {len(shape)}\nsizes: {sizes}\nendian: little\n"
        header += f"encoding: {encoding}\n" + (f"data file: {data_path.name}\n" if data_path else "\n")
    else:
        header = f"NDims = {len(shape)}\nDimSize = {sizes}\nElementType = MET_SHORT\nBinaryData = True\n"
        header += (
            f"CompressedData = {encoding != 'raw'}\nElementDataFile = {data_path.name if data_path else 'LOCAL'}\n"
        )
    content = ENCODERS[encoding](content)
    content = content[: int(len(content) * retained_fraction)]
    if data_path:
        data_path.write_bytes(content)
    path.write_bytes(header.encode() + (b"" if data_path else content))
    return path


@pytest.mark.parametrize(("extension", "encoding"), LAYOUTS)
@pytest.mark.parametrize("shape", [(1200, 1200, 1200), (30, 300, 400, 400)])
def test_read_header_rejects_small_file_with_huge_declared_size(tmp_path, extension, encoding, shape):
    path = save_with_declared_shape(tmp_path / f"x{extension}", create_noise(0), shape, encoding)
    for content in ("image", "label"):
        with pytest.raises(InputError, match=f"x{extension} cannot be read: its header declares"):
            read_header(path, content)


@pytest.mark.parametrize(("extension", "encoding"), LAYOUTS)
@pytest.mark.parametrize(("slice_count", "retained_fraction"), [(5, 0.8), (6, 1.0)], ids=["truncated", "missing-slice"])
def test_truncated_stream_is_rejected(tmp_path, extension, encoding, slice_count, retained_fraction):
    path = save_with_declared_shape(tmp_path / f"x{extension}", create_noise(0), (5, 11, 14), encoding)
    assert np.array_equal(read_scan(path).voxels, create_noise(0))
    with pytest.raises(InputError, match=f"x{extension} cannot be read"):
        read_scan(save_with_declared_shape(path, create_noise(0), (slice_count, 11, 14), encoding, retained_fraction))


@pytest.mark.parametrize(("extension", "encoding"), [layout for layout in LAYOUTS if layout[1] != "raw"])
def test_highly_compressed_stream_size_is_verified_before_loading(tmp_path, monkeypatch, extension, encoding):
    monkeypatch.setitem(voxel_stream._MAX_UNVERIFIED_BYTES, encoding, 0)
    voxels = np.pad(create_box_labels(), ((0, 5), (0, 289), (0, 286)))
    path = save_with_declared_shape(tmp_path / f"x{extension}", voxels, voxels.shape, encoding)
    assert np.array_equal(read_volume(path, "label").voxels, voxels)
    voxels[0, :20] = create_noise(0, (20, 300))  # Noise keeps the compression ratio plausible.
    with pytest.raises(InputError, match="its header declares"):
        read_header(save_with_declared_shape(path, voxels, (11, 300, 300), encoding), "label")


def test_large_label_in_several_gzip_members_is_read(tmp_path):
    voxels = np.pad(create_box_labels(), ((0, 65), (0, 501), (0, 498)))
    content = save_with_declared_shape(tmp_path / "x.nii", voxels, voxels.shape, "raw").read_bytes()
    (tmp_path / "x.nii.gz").write_bytes(gzip.compress(content[:5000]) + gzip.compress(content[5000:]))
    assert np.array_equal(read_volume(tmp_path / "x.nii.gz", "label").voxels, voxels)


def test_metaimage_with_huge_compressed_size_is_rejected(tmp_path):
    path = save_with_declared_shape(tmp_path / "x.mha", create_noise(0), (5, 11, 14), "zlib")
    path.write_bytes(path.read_bytes().replace(b"ElementDataFile", b"CompressedDataSize = 9000000000\nElementDataFile"))
    with pytest.raises(InputError, match="truncated"):
        read_header(path, "image")


def test_corrupt_metaimage_stream_is_rejected(tmp_path):
    path = save_with_declared_shape(tmp_path / "x.mhd", create_noise(0), (5, 11, 14), "zlib")
    content = bytearray(zlib.compress(create_noise(0).tobytes(), 0))
    content[100] ^= 1
    path.with_suffix(".raw").write_bytes(content)
    with pytest.raises(InputError, match="damaged"):
        read_scan(path)


def test_big_endian_compressed_metaimage_is_read(tmp_path):
    path = save_with_declared_shape(tmp_path / "x.mha", create_noise(0).byteswap(), (5, 11, 14), "zlib")
    path.write_bytes(path.read_bytes().replace(b"BinaryData =", b"BinaryDataByteOrderMSB = True\nBinaryData ="))
    assert np.array_equal(read_scan(path).voxels, create_noise(0))


@pytest.mark.parametrize("extension", [".nhdr", ".mhd"])
@pytest.mark.parametrize(
    "data_file_field", ["s%02d.raw 1 5 1", "LIST\n" + "\n".join(f"s0{index}.raw" for index in range(1, 6))]
)
def test_per_slice_data_files_are_read_and_verified(tmp_path, extension, data_file_field):
    path = save_with_declared_shape(tmp_path / f"x{extension}", create_noise(0), (5, 11, 14), "raw")
    path.write_text(path.read_text().replace("x.raw", data_file_field))
    for index, plane in enumerate(create_noise(0), 1):
        (tmp_path / f"s0{index}.raw").write_bytes(plane.astype("<i2").tobytes())
    assert np.array_equal(read_scan(path).voxels, create_noise(0))
    (tmp_path / "s04.raw").write_bytes(b"short")
    with pytest.raises(InputError, match=r"s04\.raw contains fewer"):
        read_header(path, "image")


def test_allocation_failure_error_names_file(tmp_path, monkeypatch):
    monkeypatch.setattr(sitk.ImageFileReader, "Execute", Mock(side_effect=MemoryError))
    with pytest.raises(EngineError, match=r"out of memory while reading .*x\.nrrd"):
        read_scan(save_image(create_noise(0), tmp_path / "x.nrrd"))


def test_ascii_nrrd_is_read_and_verified(tmp_path):
    header = "NRRD0004\ntype: double\ndimension: 3\nsizes: {}\nencoding: ascii\n\n"
    text = " ".join(map(str, create_box_labels().ravel()))
    (tmp_path / "x.nrrd").write_text(header.format("14 11 5") + text)
    assert np.array_equal(read_scan(tmp_path / "x.nrrd").voxels, create_box_labels())
    (tmp_path / "x.nrrd").write_text(header.format("1200 1200 1200") + text)
    with pytest.raises(InputError, match="its header declares"):
        read_header(tmp_path / "x.nrrd", "image")


@pytest.mark.parametrize("content", ["image", "label"])
@pytest.mark.parametrize("storage", ["contiguous", "chunked", "virtual", "external"])
def test_read_header_rejects_unwritten_hdf5_dataset(tmp_path, content, storage):
    shape = (1200, 1200, 1200)
    with h5py.File(tmp_path / "x.h5", "w") as file:
        for name in ("image", "label"):
            if storage == "virtual":
                file.create_virtual_dataset(name, h5py.VirtualLayout(shape, "u1"))
            elif storage == "chunked":
                dataset = file.create_dataset(name, shape, "u1", chunks=(8, 64, 64), compression="gzip")
                dataset[:5, :11, :14] = create_box_labels()
            elif storage == "external":
                data_path = save_image(create_box_labels(), tmp_path / "data.nrrd")
                file.create_dataset(name, shape, "u1", external=str(data_path))
            else:
                file.create_dataset(name, shape, "u1")
    with pytest.raises(InputError, match=r"x\.h5 cannot be read.*were written"):
        read_header(tmp_path / "x.h5", content)


def test_sparse_hdf5_label_and_virtual_scan_are_read(tmp_path):
    voxels = np.pad(create_box_labels(), ((0, 65), (0, 501), (0, 498)))
    with h5py.File(tmp_path / "x.h5", "w") as file:
        file.create_dataset("label", voxels.shape, "u1", chunks=(8, 64, 64))[:5, :11, :14] = create_box_labels()
        layout = h5py.VirtualLayout(voxels.shape, "u1")
        layout[:] = h5py.VirtualSource(file.create_dataset("source", data=voxels, compression="lzf"))
        file.create_virtual_dataset("image", layout)
    for content in ("image", "label"):
        assert np.array_equal(read_volume(tmp_path / "x.h5", content).voxels, voxels)
