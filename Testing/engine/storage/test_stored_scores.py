"""`stored/scores4` was written in run format 4, whose mean distances counted a miss as the scan's diagonal."""

import json
import shutil

import pytest

from dcclnet_core.storage.evaluation_summary import EvaluationSummary
from dcclnet_core.storage.run_directory import RunDirectory

from support import REPOSITORY_ROOT


def test_version4_scores_load_with_distances_over_detected_structures(tmp_path):
    run = RunDirectory(shutil.copytree(REPOSITORY_ROOT / "Testing" / "stored" / "scores4", tmp_path / "run"))
    stored = json.loads(run.get_scores_path("test").read_bytes())
    assert stored["mean"]["hd95"] == pytest.approx(15.215, abs=1e-3)
    (summary,) = EvaluationSummary.load_all(run)
    mean = summary.evaluation.mean
    spleen = summary.evaluation.class_means["spleen"]
    assert mean.dice == pytest.approx(stored["mean"]["dice"])
    assert (mean.hd95, mean.asd) == pytest.approx((8.139, 5.092), abs=1e-3)
    assert (mean.found_count, mean.miss_count, mean.false_detection_count) == (2, 1, 0)
    assert (spleen.dice, spleen.hd95, spleen.asd) == (0, None, None)
    assert [(case.name, case.image_base64) for case in summary.cases] == [
        (case["name"], case["picture"]) for case in stored["cases"]
    ]
