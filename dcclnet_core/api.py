"""The public Python API, documented in docs/python.md.

Each function is imported on first use, so that `check` and `evaluate` never load torch.
"""

from importlib import import_module
from typing import TYPE_CHECKING, Any

from dcclnet_core.errors import EngineError, InputError
from dcclnet_core.schemas.events import Event, Finding

if TYPE_CHECKING:
    from dcclnet_core.data.checks.dataset_checks import check
    from dcclnet_core.evaluation.evaluator import evaluate
    from dcclnet_core.evaluation.volumetry import measure
    from dcclnet_core.workflows.assess import assess
    from dcclnet_core.workflows.demo import demo
    from dcclnet_core.workflows.review import review, suggest
    from dcclnet_core.workflows.segment import segment
    from dcclnet_core.workflows.train import resume, train

__all__ = [
    "EngineError",
    "Event",
    "Finding",
    "InputError",
    "assess",
    "check",
    "demo",
    "evaluate",
    "measure",
    "resume",
    "review",
    "segment",
    "suggest",
    "train",
]

_MODULE_BY_FUNCTION = {
    "check": "data.checks.dataset_checks",
    "train": "workflows.train",
    "resume": "workflows.train",
    "segment": "workflows.segment",
    "evaluate": "evaluation.evaluator",
    "review": "workflows.review",
    "suggest": "workflows.review",
    "assess": "workflows.assess",
    "measure": "evaluation.volumetry",
    "demo": "workflows.demo",
}

if not TYPE_CHECKING:  # With a module-level `__getattr__`, a type checker would accept any misspelled name.

    def __getattr__(name: str) -> Any:
        if name not in _MODULE_BY_FUNCTION:
            raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
        return getattr(import_module(f"dcclnet_core.{_MODULE_BY_FUNCTION[name]}"), name)
