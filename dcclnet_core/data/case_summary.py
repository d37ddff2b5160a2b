"""Read each case once, and summarize it for the dataset checks and the planner."""

import hashlib
from dataclasses import dataclass, field, replace

import numpy as np
from numpy.typing import NDArray

from dcclnet_core.data.draft_detection import has_draft_label
from dcclnet_core.data.similarity.signatures import (
    KeypointSignature,
    compute_keypoint_signature,
    create_empty_signature,
)
from dcclnet_core.data.similarity.thumbnails import compute_thumbnail
from dcclnet_core.errors import AmbiguousInputError, InputError
from dcclnet_core.geometry.grid import Grid
from dcclnet_core.geometry.orientation import Orientation
from dcclnet_core.io.image_reader import Volume, has_constant_intensity
from dcclnet_core.io.label_reader import LabelMap, read_labels
from dcclnet_core.io.scan_reader import read_scan_source
from dcclnet_core.messages import Message
from dcclnet_core.preprocessing.scan_descriptor import ScanDescriptor
from dcclnet_core.schemas.cases import Case, Role
from dcclnet_core.schemas.error_hints import ErrorHint
from dcclnet_core.schemas.events import Finding
from dcclnet_core.schemas.label_classes import Segment

# Headers often contain round numbers. This offset keeps them away from the boundaries of the 0.1 mm quantization, so
# that rounding errors in a copy's header do not change its `scan_hash`.
_QUANTIZATION_OFFSET = 0.3183


@dataclass(frozen=True)
class CaseSummary:
    """Holds the geometry, content hashes, segment statistics and findings of one case, without its voxel arrays."""

    case: Case
    grid: Grid | None = None
    """None if the scan cannot be used."""
    scan_digest: str = ""
    label_digest: str = ""
    """Empty if the case has no usable label."""
    segments: tuple[Segment, ...] = ()
    segment_voxel_counts: tuple[int, ...] = ()
    findings: tuple[Finding, ...] = ()
    descriptor: ScanDescriptor | None = None
    modality_count: int = 1
    unannotated_slice_count: int = 0
    reader_warnings: tuple[tuple[str, str], ...] = ()
    """The finding code and message of each warning from the scan and label readers."""
    is_unedited_draft: bool = False
    signature: KeypointSignature = field(default_factory=create_empty_signature, compare=False, repr=False)
    thumbnail: NDArray[np.float32] | None = field(default=None, compare=False, repr=False)

    @property
    def case_hash(self) -> str:
        """A hash of the voxels and segments. Renaming a file or saving it again does not change it."""
        return hashlib.sha256((self.scan_digest + self.label_digest).encode()).hexdigest()[:32]

    @property
    def scan_hash(self) -> str:
        """A hash of the scan's voxels and position, independent of the file name and the stored axis order."""
        assert self.grid
        quantized_affine = np.floor(
            10 * Orientation.from_grid(self.grid).compute_affine(self.grid) + _QUANTIZATION_OFFSET
        )
        return hashlib.sha256(self.scan_digest.encode() + quantized_affine.astype(np.int64).tobytes()).hexdigest()[:24]

    @property
    def annotated_segments(self) -> list[Segment]:
        """The segments that have voxels, or that a reviewer accepted as empty."""
        pairs = zip(self.segments, self.segment_voxel_counts, strict=True)
        return [segment for segment, voxel_count in pairs if voxel_count or segment.accepted_tag]

    @property
    def nonempty_segments(self) -> list[Segment]:
        """The segments that have at least one voxel."""
        pairs = zip(self.segments, self.segment_voxel_counts, strict=True)
        return [segment for segment, voxel_count in pairs if voxel_count]


def summarize_case(case: Case) -> CaseSummary:
    """Read `case` and return its summary. An unusable scan or label becomes a finding, not an exception."""
    try:
        scan = read_scan_source(case.source)
    except InputError as error:
        return CaseSummary(case, findings=(Finding("unreadable-scan", "error", error.message, case.name),))
    if has_constant_intensity(scan):
        message = Message("{scan} has the same value in every voxel, and is skipped.", scan=case.source.description)
        return CaseSummary(case, findings=(Finding("blank-scan", "warning", message, case.name),))
    signature = compute_keypoint_signature(scan)
    thumbnail = compute_thumbnail(scan)
    try:
        labels = read_case_labels(case, scan)
    except InputError as error:
        finding = Finding("unusable-label", "warning" if case.role is Role.TEST else "error", error.message, case.name)
        if isinstance(error, AmbiguousInputError):
            finding = replace(finding, code=error.code, choices=error.choices)
        return replace(
            create_case_summary(case, scan, None), findings=(finding,), signature=signature, thumbnail=thumbnail
        )
    return replace(
        create_case_summary(case, scan, labels),
        descriptor=ScanDescriptor.from_scan(scan),
        is_unedited_draft=has_draft_label(case),
        signature=signature,
        thumbnail=thumbnail,
    )


def read_case_labels(case: Case, scan: Volume) -> LabelMap | None:
    """Read the label of a case, resample it to the scan's grid and mark its unannotated slices.

    Args:
        case: The case whose label path, frame and options apply.
        scan: The scan that was read from `case.source`.

    Returns:
        The label map, or None if the case has no label.

    Raises:
        InputError: The label is unreadable, ambiguous or not aligned with the scan.
    """
    if not case.label_path:
        return None
    return (
        read_labels(case.label_path, case.frame_number, case.options)
        .resample_to_grid(scan.grid, case.image_path, case.options)
        .mark_unannotated_slices(case.options)
    )


def create_case_summary(case: Case, scan: Volume, labels: LabelMap | None) -> CaseSummary:
    """Summarize a case that is already in memory.

    Args:
        case: The case that was read.
        scan: Its scan.
        labels: Its label on the scan's grid, or None to summarize only the scan.

    Returns:
        The summary, without the descriptor, draft flag, signature and thumbnail that `summarize_case` adds.
    """
    summary = CaseSummary(
        case,
        scan.grid,
        compute_scan_digest(scan),
        modality_count=1 + len(scan.extra_modalities),
        reader_warnings=scan.warnings,
    )
    if labels is None:
        return summary
    segment_keys = ascii([segment.name or segment.value for segment in labels.segments])
    segment_keys += "".join(segment.accepted_tag or "" for segment in labels.segments)
    return replace(
        summary,
        label_digest=_hash_slices(Orientation.from_grid(scan.grid).apply(labels.voxels), np.uint8, segment_keys),
        segments=labels.segments,
        reader_warnings=scan.warnings + labels.warnings,
        segment_voxel_counts=tuple(labels.voxel_counts),
        unannotated_slice_count=int(labels.sparse_annotation.unannotated.sum()) if labels.sparse_annotation else 0,
        findings=_create_label_findings(case, labels),
    )


def compute_scan_digest(scan: Volume) -> str:
    """Return the concatenated digests of the modalities of `scan`, independent of axis order and storage type."""
    orientation = Orientation.from_grid(scan.grid)
    return "".join(
        _hash_slices(orientation.apply(voxels), np.float32) for voxels in (scan.voxels, *scan.extra_modalities)
    )


def _create_label_findings(case: Case, labels: LabelMap) -> tuple[Finding, ...]:
    findings = []
    if labels.has_overlaps:
        message = Message(
            "{path} has overlapping segments. Where they overlap, the smaller one is used.", path=labels.path
        )
        findings.append(Finding("overlapping-segments", "warning", message, case.name))
    if labels.uses_scan_header:
        message = Message(
            "{path} is used with its scan's header, without resampling. Check its alignment on the scan.",
            path=labels.path,
        )
        findings.append(Finding("borrowed-header", "warning", message, case.name))
    if labels.sparse_annotation:
        message = Message(
            "{path} is sparsely annotated: {slice_count} slices count as unlabeled. {hint}",
            path=labels.path,
            slice_count=int(labels.sparse_annotation.unannotated.sum()),
            hint=ErrorHint.DECLARE_ANNOTATION_COMPLETE,
        )
        code = "partly-accepted" if labels.sparse_annotation.is_partially_accepted else "partly-drawn"
        findings.append(Finding(code, "note", message, case.name))
    if labels.voxels.all():
        message = Message(
            "{path} has no 0, the value of background, so each of its values is learned as a structure.",
            path=labels.path,
        )
        findings.append(Finding("no-background", "warning", message, case.name))
    if labels.outside_fraction:
        message = Message(
            "{fraction:.1%} of the labeled voxels in {path} lie outside its scan, and are not used.",
            fraction=labels.outside_fraction,
            path=labels.path,
        )
        findings.append(Finding("label-outside-scan", "warning", message, case.name))
    return tuple(findings)


def _hash_slices(slices: NDArray, dtype: type[np.generic], salt: str = "") -> str:
    digest = hashlib.sha256(f"{slices.shape}{salt}".encode())
    for plane in slices:
        digest.update(np.ascontiguousarray(plane, dtype).data)
    return digest.hexdigest()
