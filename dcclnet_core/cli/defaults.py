"""Default values of the API functions, for display in `--help`.

The modules that define these values import numpy or torch, which `--help` must not load. `test_commands.py` compares
the values with their definitions.
"""

from dcclnet_core.config.recipe import get_default_minutes

DEFAULT_DEVICE = "auto"
DEFAULT_RECIPE = "auto"
DEFAULT_SUGGESTION_COUNT = 5
DEFAULT_MAX_FOLD_COUNT = 5
DEFAULT_DEMO_DIRECTORY = "dcclnet-demo"
DEFAULT_MINUTES_TEXT = f"{get_default_minutes('cuda')} on a CUDA GPU, otherwise {get_default_minutes('cpu')}"
