"""The record of the model and the cases from which a derived file was computed."""

import hashlib
import json
from collections.abc import Iterable, Mapping
from dataclasses import dataclass, field
from pathlib import Path

from dcclnet_core.schemas.cases import Case
from dcclnet_core.storage.change_detection.input_files import ChangeTokenCalculator, is_case_unavailable
from dcclnet_core.storage.migrations import LEGACY_SIGNATURE
from dcclnet_core.storage.model_metadata import read_model_metadata
from dcclnet_core.utils.codec import stored_keys, stored_options


@stored_keys("change_token", "signature", "is_readable")
@dataclass(frozen=True)
class CaseRecord:
    """The state of one case's files when a derived file was computed or last verified."""

    change_token: str
    """The token of the files' metadata. While it matches, their content need not be read."""
    signature: str = ""
    """The signature of the voxels, segments and geometry. It is empty if the case produced no result."""
    is_readable: bool = True
    """False if the scan could not be read at the last verification, so that `signature` is from an earlier one."""


LEGACY_RECORD = CaseRecord("", LEGACY_SIGNATURE)
"""The record of each case in a file from before run format 5. It matches no content."""


@stored_options(required_keys=("model_signature", "cases"), ignore_unknown_keys=True)
@stored_keys("model_signature", "cases")
@dataclass(frozen=True)
class InputRecord:
    """The model and cases from which scores or a review queue were computed."""

    model_signature: str = ""
    """Empty before run format 5, and for cross-validation, whose scores come from separately trained models."""
    cases: Mapping[str, CaseRecord] = field(default_factory=dict)
    """The record of each case, by case name."""

    def is_legacy(self, case_name: str) -> bool:
        """Return whether the record of `case_name` is from before run format 5, and so cannot be verified."""
        return case_name in self.cases and self.cases[case_name].signature == LEGACY_RECORD.signature

    def is_from_other_model(self, model_path: Path) -> bool:
        """Return whether `model_path` differs from the recorded model. The result is False if either is missing."""
        if not (self.model_signature and model_path.exists()):
            return False
        return self.model_signature != compute_model_signature(model_path)

    def find_modified_cases(self, cases: Iterable[Case]) -> list[Case]:
        """Return the available `cases` that are new or whose change token differs. Their content may be unchanged."""
        calculator = ChangeTokenCalculator()
        return [
            case
            for case in cases
            if not is_case_unavailable(case)
            and (case.name not in self.cases or self.cases[case.name].change_token != calculator.compute_token(case))
        ]


def compute_model_signature(model_path: Path) -> str:
    """Hash what determines the predictions of `model_path`: weights, preprocessing, postprocessing and classes."""
    model_metadata = {key: value for key, value in read_model_metadata(model_path).items() if key != "training"}
    return hashlib.sha256(json.dumps(model_metadata, sort_keys=True).encode()).hexdigest()[:32]
