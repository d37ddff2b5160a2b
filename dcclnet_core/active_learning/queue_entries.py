"""Create review queue entries from case summaries."""

from dcclnet_core.data.case_summary import CaseSummary
from dcclnet_core.data.case_verification import compute_case_signature
from dcclnet_core.geometry.orientation import Orientation
from dcclnet_core.storage.review_queue import QueueEntry


def create_queue_entry(summary: CaseSummary) -> QueueEntry:
    """Create the review queue entry of a scan.

    Args:
        summary: The summary of a readable scan.

    Returns:
        An entry without a draft or an expected error, whose focus voxel is the center of the scan.
    """
    assert summary.grid
    orientation = Orientation.from_grid(summary.grid)
    shape = orientation.get_shape(summary.grid)
    return QueueEntry(
        summary.case.name,
        summary.case.patient,
        summary.scan_hash,
        orientation.compute_affine(summary.grid).tolist(),
        slice_count=shape[0],
        is_slice_order_reversed=orientation.axis_order[0] in orientation.flipped_axes,
        focus_voxel_index=tuple(size // 2 for size in shape),
        signature=compute_case_signature(summary),
    )
