"""The DICOM Modality codes that determine whether a scan is CT, for both the engine and the Slicer module."""

from dcclnet_core.schemas.dataset_options import Modality

MODALITY_BY_DICOM_CODE: dict[str, Modality] = {"CT": "ct", "MR": "other", "PT": "other", "NM": "other", "US": "other"}
