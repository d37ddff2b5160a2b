"""An end-to-end test for the Slicer application: check, train on and segment synthetic cases."""

from collections.abc import Callable
from typing import Any
from unittest import TestCase

import numpy as np
import slicer

from dcclnet_core.schemas.cases import Role
from DCCLNetSlicerLib.logic.run_store import RunState
from DCCLNetSlicerLib.scene import display, nodes
from DCCLNetSlicerLib.scene.nodes import Node

_STEP_COUNT = 200
_SMALL_NETWORK_SETTINGS = {"size": 64, "widths": "8,16", "dropout": "0.1,0.2", "learning_rate": 0.02}
_MIN_DICE = 0.8


def run_end_to_end_test(test: TestCase, logic: Any, show_status: Callable[[str], None]) -> None:
    """Train a small network through the scripting interface, and verify its Dice on the test case.

    Args:
        test: Provides the assertions. It is skipped if the engine's packages are not installed.
        logic: A `DCCLNetSlicerLogic`.
        show_status: Displays the name of each stage.
    """
    show_status("Inspecting the environment")
    if logic.list_missing_packages():
        test.skipTest("Press Set up first.")

    show_status("Loading and checking the sample scans")
    cases = logic.load_sample_cases()
    test.assertEqual(logic.check_cases().findings_by_row_key, {})

    show_status("Training")
    run = logic.train(steps=_STEP_COUNT, settings=_SMALL_NETWORK_SETTINGS)
    test.assertIs(run.state, RunState.FINISHED)

    show_status("Segmenting the test scan")
    case = next(case for case in cases if case.role is Role.TEST)
    result_node = logic.segment(case.volume_node, model=run)
    for segment in nodes.list_segments(case.segmentation_node):
        name = segment.GetName()
        reference = _get_segment_mask(case.segmentation_node, name, case.volume_node)
        prediction = _get_segment_mask(result_node, name, case.volume_node)
        dice = 2 * (reference & prediction).sum() / (reference.sum() + prediction.sum())
        test.assertGreater(dice, _MIN_DICE, name)
    display.show_case(case.volume_node, result_node)
    display.show_in_3d(result_node)
    show_status("The test passed")


def _get_segment_mask(segmentation_node: Node, segment_name: str, volume_node: Node) -> np.ndarray:
    segment_id = segmentation_node.GetSegmentation().GetSegmentIdBySegmentName(segment_name)
    return slicer.util.arrayFromSegmentBinaryLabelmap(segmentation_node, segment_id, volume_node) > 0
