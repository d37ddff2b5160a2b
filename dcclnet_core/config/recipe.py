"""The `Recipe` type: every training hyperparameter, with its valid range. Equation numbers refer to the paper."""

from dataclasses import dataclass, fields
from typing import Annotated, Any, Literal, NamedTuple

from dcclnet_core.config.pretrained import PRETRAINED_WEIGHTS, PretrainedWeights
from dcclnet_core.errors import InputError
from dcclnet_core.utils.codec import encode, stored_keys, stored_options

BUILT_IN_RECIPES = ("auto", "paper")
BUILT_IN_WEIGHTS_SOURCES = ("imagenet", "random")
DEFAULT_SEED = 1337
MAX_IMAGE_SIZE = 2048
MAX_SLICE_STRIDE = 8
"""The largest total downsampling factor across slices of a 3D network."""
# The default number of labeled patches per step gives about this many pixels, within these limits.
_LABELED_PIXELS_PER_STEP = 77_000
_MIN_LABELED_PATCH_COUNT = 6
_MAX_LABELED_PATCH_COUNT = 16
_LABELED_PATCH_COUNT_3D = 2
_MOBILENET_UNET_STRIDE = 16
IntensityNormalization = Literal["minmax", "percentile", "robust"]
Precision = Literal["auto", "float32", "bfloat16", "float16"]


def compute_network_stride(widths: tuple[int, ...] | None) -> int:
    """Return the total downsampling factor of the UNet with `widths`, or of the MobileNet UNet if there are none."""
    return 2 ** (len(widths) - 1) if widths else _MOBILENET_UNET_STRIDE


def get_default_minutes(device: str) -> int:
    """Return the default time budget in minutes for the torch device name `device`."""
    return 2 if device.startswith("cuda") else 5


class ValueRange(NamedTuple):
    """The inclusive range of a numeric setting, or of each item of a tuple setting."""

    minimum: float
    maximum: float


@stored_options(keys_omitted_at_default=("spatial_dims", "window_depth"))
@stored_keys(
    "name",
    "steps",
    "minutes",
    "aux_decoders",
    "teacher",
    "vit",
    "vit_weights",
    "size",
    "window",
    "intensity",
    "widths",
    "dropout",
    "labeled_batch",
    "unlabeled_batch",
    "flip_probability",
    "rotate_probability",
    "rotate_degrees",
    "optimizer",
    "learning_rate",
    "momentum",
    "weight_decay",
    "consistency_weight",
    "cross_factor",
    "feature_noise",
    "feature_drop",
    "feature_dropout",
    "teacher_decay",
    "teacher_noise",
    "validation_patients",
    "precision",
    "encoder_weights",
    "teacher_labels",
    "warm_up",
    "average_weights",
    "clean_up",
    "hard_negatives",
    "cuda_graphs",
    "spatial_dims",
    "window_depth",
)
@dataclass(frozen=True)
class Recipe:
    """The hyperparameters of a training run. The field names are the documented setting names.

    The planner derives the settings that are None. A field's default reproduces the behavior of runs that were stored
    before that setting existed.

    Raises:
        InputError: A setting is out of range, or conflicts with another.
    """

    name: str
    """`paper`, `auto`, or `custom` for a recipe file."""
    steps: Annotated[int | None, ValueRange(1, 1_000_000_000)]
    """The budget in optimizer steps. At most one of `steps` and `minutes` is set."""
    minutes: Annotated[float | None, ValueRange(0.01, 1_000_000)]
    """The budget in wall-clock minutes, including loading and saving."""

    aux_decoders: bool
    """Train three auxiliary decoders on perturbed features (Eq. 1)."""
    teacher: bool | None
    """Maintain an EMA (mean) teacher, which receives noisy images (Eqs. 2 and 3)."""
    vit: bool
    """Cross-teach with a Swin-UNet (Eqs. 5 and 6)."""
    vit_weights: str
    """The Swin-UNet's initial weights: `imagenet`, `random`, or the path of a Swin-T weights file."""

    size: Annotated[int | None, ValueRange(16, MAX_IMAGE_SIZE)]
    """The side length, in pixels, to which each slice is resized. None resamples all scans to a common spacing."""
    window: Annotated[int | None, ValueRange(16, MAX_IMAGE_SIZE)]
    """The side length of the training patches, in pixels. None means `size`, if that is set."""
    intensity: IntensityNormalization
    """Normalize by the scan's minimum and maximum, by its 0.5 and 99.5 percentiles, or according to its modality."""

    widths: Annotated[tuple[int, ...] | None, ValueRange(1, 4096)]
    """The channel count at each level of the paper's UNet. None selects the UNet with a MobileNet encoder."""
    dropout: Annotated[tuple[float, ...], ValueRange(0, 0.99)]
    """The dropout rate at each encoder level of the paper's UNet."""

    labeled_batch: Annotated[int | None, ValueRange(1, 4096)]
    """The number of labeled patches per step."""
    unlabeled_batch: Annotated[int, ValueRange(1, 4096)]
    """The number of unlabeled patches per step."""
    flip_probability: Annotated[float | None, ValueRange(0, 1)]
    """The probability of a random multiple of 90 degrees of rotation, followed by a flip."""
    rotate_probability: Annotated[float, ValueRange(0, 1)]
    """The probability of a small rotation instead."""
    rotate_degrees: Annotated[int, ValueRange(1, 180)]
    """The maximum angle of the small rotation."""

    optimizer: Literal["sgd", "adamw", "muon"]
    """With `muon`, Muon updates the CNNs' dense convolutions and AdamW updates the other parameters."""
    learning_rate: Annotated[float, ValueRange(0, 1e30)]
    """The base learning rate, which decays polynomially to zero."""
    momentum: Annotated[float, ValueRange(0, 0.9999)]
    """SGD's momentum, or AdamW's first beta."""
    weight_decay: Annotated[float, ValueRange(0, 1)]
    """The weight decay of all parameters except those that Muon updates."""

    consistency_weight: Annotated[float, ValueRange(0, 1000)]
    """The maximum of lambda 1, the weight of Eqs. 1 and 3."""
    cross_factor: Annotated[float, ValueRange(0, 1000)]
    """The paper's u. Lambda 2, the weight of Eq. 6, is u times lambda 1."""
    feature_noise: Annotated[float, ValueRange(0, 10)]
    """Features are scaled by 1 + U(-feature_noise, feature_noise)."""
    feature_drop: Annotated[tuple[float, ...], ValueRange(0, 1)]
    """The range of gamma, the fraction of the peak activation at which features are dropped."""
    feature_dropout: Annotated[float, ValueRange(0, 0.99)]
    """The dropout rate before the third auxiliary decoder."""
    teacher_decay: Annotated[float, ValueRange(0, 1)]
    """The EMA decay of the teacher's weights (lambda in Eq. 2)."""
    teacher_noise: Annotated[float, ValueRange(0, 10)]
    """The standard deviation of the noise on the teacher's input. The noise is clipped at twice this value."""

    validation_patients: Annotated[int, ValueRange(0, 1_000_000)]
    """The number of labeled patients to hold out for validation. The seed determines which."""
    precision: Precision
    """The floating-point precision of the networks. `auto` selects the fastest that the device supports."""

    encoder_weights: str = "imagenet"
    """The MobileNet encoder's initial weights: `imagenet`, `random`, or the path of a weights file."""
    teacher_labels: bool = False
    """Train on the teacher's pseudo-labels of entire scans, instead of with the consistency loss of Eq. 3."""
    warm_up: Annotated[float, ValueRange(0, 1)] = 0.0
    """The fraction of the run over which the learning rate warms up."""
    average_weights: bool = False
    """Export a moving average of the UNet's weights instead of its final weights."""
    clean_up: bool = False
    """Remove small, low-confidence connected components of a class that has one component in every labeled scan."""
    hard_negatives: bool = False
    """Sample some patches at regions of the labeled scans that the network misclassifies."""
    cuda_graphs: bool = False
    """Replay each step from a CUDA graph on an NVIDIA GPU."""
    spatial_dims: Annotated[int | None, ValueRange(2, 3)] = None
    """2 for a network that predicts slices, or 3 for the 3D UNet. None means 2, unless the parent model is 3D."""
    window_depth: Annotated[int | None, ValueRange(16, MAX_IMAGE_SIZE)] = None
    """The number of slices in each patch of the 3D UNet."""

    def __post_init__(self) -> None:
        self._validate_ranges()
        if self.steps and self.minutes:
            raise InputError(
                "conflicting-settings",
                "Setting 'steps' is {steps} and 'minutes' is {minutes}. "
                "Specify the budget either in steps or in minutes, not both.",
                steps=self.steps,
                minutes=self.minutes,
            )
        self._validate_sizes()
        self._validate_3d_settings()
        if self.uses_slice_sampler and (self.flip_probability or 0) + self.rotate_probability > 1:
            raise InputError(
                "conflicting-settings",
                "Settings 'flip_probability' ({flip}) and 'rotate_probability' ({rotate}) must add up to 1 at most.",
                flip=self.flip_probability,
                rotate=self.rotate_probability,
            )
        if len(self.feature_drop) != 2 or self.feature_drop[0] > self.feature_drop[1]:
            raise InputError(
                "invalid-setting",
                "Setting 'feature_drop' is {value}. It must be a range, such as [0.6, 0.9].",
                value=list(self.feature_drop),
            )

    def _validate_ranges(self) -> None:
        for setting in fields(self):
            value = getattr(self, setting.name)
            if value is None:
                continue
            items = value if isinstance(value, tuple) else (value,)
            for minimum, maximum in getattr(setting.type, "__metadata__", ()):
                if not all(minimum <= item <= maximum for item in items):
                    raise InputError(
                        "setting-out-of-range",
                        "Setting '{setting}' is {value}. It must lie from {minimum} to {maximum}.",
                        setting=setting.name,
                        value=value,
                        minimum=minimum,
                        maximum=maximum,
                    )

    def _validate_sizes(self) -> None:
        if self.widths and (len(self.widths) < 2 or len(self.widths) != len(self.dropout)):
            raise InputError(
                "conflicting-settings",
                "Settings 'widths' ({widths}) and 'dropout' ({dropout}) need one value each per level, "
                "for two levels or more.",
                widths=list(self.widths),
                dropout=list(self.dropout),
            )
        for name, side_length in (("size", self.size), ("window", self.window)):
            if side_length and (side_length % self.stride or side_length < 2 * self.stride):
                raise InputError(
                    "invalid-setting",
                    "Setting '{setting}' is {value}. It must be a multiple of {stride}, from {minimum} up.",
                    setting=name,
                    value=side_length,
                    stride=self.stride,
                    minimum=2 * self.stride,
                )
        if self.size and self.patch_size > self.size:
            raise InputError(
                "conflicting-settings",
                "Setting 'window' ({window}) must not exceed 'size' ({size}).",
                window=self.window,
                size=self.size,
            )

    def _validate_3d_settings(self) -> None:
        if self.spatial_dims == 3 and self.enabled_2d_only_settings:
            raise InputError(
                "conflicting-settings",
                "Setting 'spatial_dims' is 3, but these settings need a 2D network: {settings}.",
                settings=", ".join(self.enabled_2d_only_settings),
            )
        if self.window_depth and self.spatial_dims != 3:
            raise InputError(
                "conflicting-settings",
                "Setting 'window_depth' is {value}, which needs spatial_dims=3.",
                value=self.window_depth,
            )
        if self.window_depth and self.window_depth % MAX_SLICE_STRIDE:
            raise InputError(
                "invalid-setting",
                "Setting 'window_depth' is {value}. It must be a multiple of {stride}.",
                value=self.window_depth,
                stride=MAX_SLICE_STRIDE,
            )

    @property
    def enabled_2d_only_settings(self) -> list[str]:
        """Return the names of the enabled settings that a 3D network does not support."""
        return [name for name in ("size", "widths", "vit") if getattr(self, name)]

    @property
    def stride(self) -> int:
        """Return the network's total downsampling factor, which must divide the patch size."""
        return compute_network_stride(self.widths)

    @property
    def patch_size(self) -> int:
        """Return the side length of a training patch, in pixels."""
        patch_size = self.window or self.size
        assert patch_size, "the planner must set `window` first"
        return patch_size

    @property
    def uses_slice_sampler(self) -> bool:
        """Return whether training uses the paper's slice sampler and augmentation, not the patch sampler."""
        return self.size is not None and self.flip_probability is not None

    @property
    def uses_unlabeled_data(self) -> bool:
        """Return whether training uses unlabeled scans, or may do so while `teacher` is still None."""
        return self.aux_decoders or self.teacher is not False or self.vit

    @property
    def labeled_patch_count(self) -> int:
        """Return `labeled_batch`, or its default for the patch size."""
        if self.labeled_batch:
            return self.labeled_batch
        if self.spatial_dims == 3:
            return _LABELED_PATCH_COUNT_3D
        patch_count = round(_LABELED_PIXELS_PER_STEP / self.patch_size**2)
        return min(max(patch_count, _MIN_LABELED_PATCH_COUNT), _MAX_LABELED_PATCH_COUNT)

    def get_weights_source(self, weights: PretrainedWeights) -> str:
        """Return the source of the initial `weights`: `imagenet`, `random` or `file`."""
        source = getattr(self, weights.setting_name)
        return source if source in BUILT_IN_WEIGHTS_SOURCES else "file"

    def to_json_without_paths(self) -> dict[str, Any]:
        """Encode the settings for the model file, with `file` in place of each weights path."""
        return encode(self) | {weights.setting_name: self.get_weights_source(weights) for weights in PRETRAINED_WEIGHTS}
