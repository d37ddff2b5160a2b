"""Selection of the inferer for a network."""

from dcclnet_core.inference.base import Inferer
from dcclnet_core.inference.slice_inferer import SliceInferer
from dcclnet_core.inference.sliding_window_inferer import SlidingWindowInferer
from dcclnet_core.inference.tta import TTAConfig
from dcclnet_core.networks.architecture import Architecture
from dcclnet_core.preprocessing.pipeline import PreprocessingConfig
from dcclnet_core.runtime.device import Runtime


def create_inferer(
    architecture: Architecture, preprocessing: PreprocessingConfig, tta: TTAConfig, runtime: Runtime
) -> Inferer:
    """Create the inferer for a network of `architecture`. `Inferer` documents the other arguments."""
    inferer_type = SlidingWindowInferer if architecture.spatial_dims == 3 else SliceInferer
    return inferer_type(preprocessing, tta, runtime)
