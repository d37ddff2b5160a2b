"""Reference statistics of the labeled scans, for detecting out-of-distribution scans and predictions."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass

from dcclnet_core.preprocessing.modality_detection import is_ct_dataset
from dcclnet_core.preprocessing.scan_descriptor import ScanDescriptor
from dcclnet_core.schemas.label_classes import LabelClass
from dcclnet_core.utils.codec import stored_keys

# An outlier lies outside the labeled range by more than these factors.
_FIELD_OF_VIEW_OUTLIER_FACTOR = 2.5
_VOLUME_OUTLIER_FACTOR = 4


@stored_keys(
    "is_ct",
    "plane",
    min_field_of_view_mm="least_field",
    max_field_of_view_mm="most_field",
    min_volumes_mm3="least_volumes",
    max_volumes_mm3="most_volumes",
)
@dataclass(frozen=True)
class ReferenceStatistics:
    """Summarizes the labeled scans. It is stored in the model file, and therefore holds only rounded ranges.

    Attributes:
        is_ct: Whether the labeled scans are CT in HU, or None if that is unknown or they conflict.
        plane: The slice plane of the labeled scans, or None if it is unknown or differs between them.
        min_field_of_view_mm: The minimum extent in (slice, row, column) order. It is empty if no scan has a spacing.
        max_field_of_view_mm: The corresponding maximum.
        min_volumes_mm3: The minimum labeled volume of each foreground class.
        max_volumes_mm3: The corresponding maximum.
    """

    is_ct: bool | None = None
    plane: str | None = None
    min_field_of_view_mm: tuple[float, ...] = ()
    max_field_of_view_mm: tuple[float, ...] = ()
    min_volumes_mm3: tuple[float, ...] = ()
    max_volumes_mm3: tuple[float, ...] = ()

    @classmethod
    def from_descriptors(
        cls,
        labeled_descriptors: Sequence[ScanDescriptor],
        volumes_mm3: Sequence[Sequence[float]] = (),
        unlabeled_descriptors: Sequence[ScanDescriptor] = (),
    ) -> "ReferenceStatistics":
        """Compute the statistics of a dataset.

        Args:
            labeled_descriptors: The descriptor of each labeled scan.
            volumes_mm3: For each foreground class, its labeled volumes.
            unlabeled_descriptors: The descriptors of the remaining scans, which are used only to detect the modality.

        Returns:
            The statistics, with each range rounded to two significant digits.
        """
        is_ct = None
        if labeled_descriptors:
            is_ct = is_ct_dataset(
                [descriptor.modality for descriptor in labeled_descriptors],
                [descriptor.modality for descriptor in unlabeled_descriptors],
            )
        planes = {descriptor.plane for descriptor in labeled_descriptors}
        fields_of_view = [
            descriptor.field_of_view_mm for descriptor in labeled_descriptors if descriptor.field_of_view_mm
        ]
        extents_by_axis = list(zip(*fields_of_view, strict=True))
        return cls(
            is_ct=is_ct,
            plane=planes.pop() if len(planes) == 1 else None,
            min_field_of_view_mm=tuple(_round_to_two_digits(min(extents)) for extents in extents_by_axis),
            max_field_of_view_mm=tuple(_round_to_two_digits(max(extents)) for extents in extents_by_axis),
            min_volumes_mm3=tuple(_round_to_two_digits(min(volumes)) for volumes in volumes_mm3),
            max_volumes_mm3=tuple(_round_to_two_digits(max(volumes)) for volumes in volumes_mm3),
        )

    def describe_scan_differences(self, descriptor: ScanDescriptor) -> Iterator[str]:
        """Compare a scan's modality, slice plane and field of view with those of the labeled scans.

        Args:
            descriptor: The scan's descriptor.

        Yields:
            For each difference, a clause that follows the scan's name, such as "has coronal slices, and ...".
        """
        if self.is_ct and descriptor.modality.is_ct is False:
            yield "is not in Hounsfield units, but the labeled scans are CT"
        if self.is_ct and descriptor.modality.is_likely_mr:
            yield "has no negative value, and may not be CT in Hounsfield units as the labeled scans are"
        if self.is_ct is False and descriptor.modality.is_ct:
            yield "looks like CT, and the labeled scans do not"
        descriptor = descriptor.reslice(self.plane)
        if self.plane and descriptor.plane and descriptor.plane != self.plane:
            yield f"has {descriptor.plane} slices, and the labeled scans have {self.plane} ones"
        elif descriptor.field_of_view_mm and self._is_field_of_view_outlier(descriptor.field_of_view_mm):
            yield (
                f"covers {_format_field_of_view(descriptor.field_of_view_mm)} mm, and the labeled scans from "
                f"{_format_field_of_view(self.min_field_of_view_mm)} to "
                f"{_format_field_of_view(self.max_field_of_view_mm)}"
            )

    def describe_volume_outliers(self, volumes_mm3: Sequence[float], classes: Sequence[LabelClass]) -> Iterator[str]:
        """Compare a prediction's class volumes with the labeled ranges.

        Args:
            volumes_mm3: The predicted volume of each class.
            classes: The model's foreground classes, in the same order.

        Yields:
            For each outlier, a clause that starts with the name of the class.
        """
        for label_class, volume, min_volume, max_volume in zip(
            classes, volumes_mm3, self.min_volumes_mm3, self.max_volumes_mm3, strict=False
        ):
            class_name = label_class.display_name
            if volume > max_volume * _VOLUME_OUTLIER_FACTOR:
                yield f"{class_name} is {volume / max_volume:.0f} times as large as the largest that was labeled"
            elif volume < min_volume / _VOLUME_OUTLIER_FACTOR:
                yield f"{class_name} is {volume / min_volume:.0%} of the smallest that was labeled"

    def _is_field_of_view_outlier(self, field_of_view_mm: Sequence[float]) -> bool:
        return any(
            extent < min_extent / _FIELD_OF_VIEW_OUTLIER_FACTOR or extent > max_extent * _FIELD_OF_VIEW_OUTLIER_FACTOR
            for extent, min_extent, max_extent in zip(
                field_of_view_mm, self.min_field_of_view_mm, self.max_field_of_view_mm, strict=False
            )
        )


def _round_to_two_digits(value: float) -> float:
    return float(f"{value:.2g}")


def _format_field_of_view(field_of_view_mm: Sequence[float]) -> str:
    """Format (slice, row, column) extents as width x height x depth."""
    return "x".join(f"{extent:.0f}" for extent in reversed(field_of_view_mm))
