"""Generate the manual's screenshots from the real widget. Run `python -m harness.screenshots` in Testing/."""

import os
import tempfile
from pathlib import Path

import numpy as np
import slicer
import vtk
from PIL import Image
from vtk.util.numpy_support import vtk_to_numpy

from harness import application, scenes
from harness.user import MODULE_PATH, SimulatedUser, process_events

RESOURCES_DIRECTORY = MODULE_PATH.parents[1] / "Resources"
SCREENSHOT_DIRECTORY = RESOURCES_DIRECTORY / "Screenshots"


def render_slice(app, width, height):
    """Render the slice view off screen, with Slicer's slice pipeline and segmentation overlay."""
    logic = app.layout_manager.slice_logic
    logic.ResizeSliceNode(width, height)
    logic.FitSliceToBackground()
    renderer = vtk.vtkRenderer()
    window = vtk.vtkRenderWindow()
    window.SetOffScreenRendering(True)
    window.SetSize(width, height)
    window.AddRenderer(renderer)
    window.SetInteractor(vtk.vtkGenericRenderWindowInteractor())
    mapper = vtk.vtkImageMapper()
    mapper.SetInputConnection(logic.GetImageDataConnection())
    mapper.SetColorWindow(255)
    mapper.SetColorLevel(127.5)
    actor = vtk.vtkActor2D()
    actor.SetMapper(mapper)
    renderer.AddViewProp(actor)
    overlay = slicer.vtkMRMLSegmentationsDisplayableManager2D()
    overlay.SetMRMLApplicationLogic(app.logic)
    group = slicer.vtkMRMLDisplayableManagerGroup()
    group.SetRenderer(renderer)
    group.AddDisplayableManager(overlay)
    group.SetMRMLDisplayableNode(logic.GetSliceNode())
    window.Render()
    image_filter = vtk.vtkWindowToImageFilter()
    image_filter.SetInput(window)
    image_filter.Update()
    return Image.fromarray(
        vtk_to_numpy(image_filter.GetOutput().GetPointData().GetScalars()).reshape(height, width, 3)[::-1]
    )


def save_screenshot(widget, name):
    process_events(0.4)
    assert widget.grab().save(str(SCREENSHOT_DIRECTORY / name))


def main(working_directory):
    SCREENSHOT_DIRECTORY.mkdir(parents=True, exist_ok=True)
    os.environ["XDG_DATA_HOME"] = str(working_directory)
    os.environ["PATH"] = f"{application.write_launcher(working_directory).parent}{os.pathsep}{os.environ['PATH']}"
    app = application.start_application(working_directory)
    # In Slicer, the layout sets the orientation.
    app.layout_manager.slice_logic.GetSliceNode().SetOrientationToAxial()
    icon = application.qt.QIcon(str(MODULE_PATH.parent / "Resources" / "Icons" / "DCCLNetSlicer.svg"))
    assert icon.pixmap(128, 128).save(str(RESOURCES_DIRECTORY / "DCCLNetSlicer.png"))

    user = SimulatedUser()
    user.wait_until_idle()
    save_screenshot(user.setup.group_box, "setup.png")
    user.click(user.setup.install_button, True)
    user.wait_until_idle()
    user.click(user.data.samples_button)
    user.wait_until_idle()
    segmentation = slicer.util.getNode("phantom01 seg")
    scan = slicer.util.getNode("phantom01")
    # Clear one segment temporarily, so that the screenshot shows a finding.
    vessel_mask = scenes.sample_segment_masks(segmentation, scan)["vessel"]
    scenes.set_segment_mask(segmentation, "Segment_3", np.zeros_like(vessel_mask), scan)
    user.click_row("phantom01")
    user.wait_until_idle()
    save_screenshot(user.data.group_box, "scans.png")
    scenes.set_segment_mask(segmentation, "Segment_3", vessel_mask, scan)
    user.data.table.widget.clearSelection()

    user.train.minutes_spin_box.setValue(1)
    user.click(user.train.train_button)
    train_presenter = user.controller.train_presenter
    user.wait_until(lambda: train_presenter.selected_run and train_presenter.selected_run.history.progress > 0.8)
    save_screenshot(user.train.group_box, "train.png")
    user.wait_until_idle()
    user.select_item(user.segment.volume_combo_box, "phantom06")
    user.click(user.segment.segment_button)
    user.wait_until_idle()
    save_screenshot(user.segment.group_box, "segment.png")
    height = user.segment.group_box.geometry.bottom() + 10
    save_screenshot(user.panel, "module.png")
    panel_image = Image.open(SCREENSHOT_DIRECTORY / "module.png")
    figure = Image.new("RGB", (panel_image.width + height, height))
    figure.paste(panel_image)
    figure.paste(render_slice(app, height, height), (panel_image.width, 0))
    figure.save(SCREENSHOT_DIRECTORY / "module.png", optimize=True)

    user.click(user.review.next_button)
    user.wait_until(lambda: user.controller.review_presenter.draft_session)
    user.press_key("K")
    user.press_key("C")
    user.window.resize(1100, 900)
    save_screenshot(user.review.toolbar.widget, "review-bar.png")
    user.window.resize(500, 900)
    user.click(user.review.toolbar.done_button)
    user.click(user.review.retrain_button)
    user.wait_until_idle()
    save_screenshot(user.panel, "review.png")
    panel_image = Image.open(SCREENSHOT_DIRECTORY / "review.png")
    crop_box = (
        0,
        user.review.group_box.geometry.top() - 5,
        panel_image.width,
        user.scores.group_box.geometry.bottom() + 5,
    )
    panel_image.crop(crop_box).save(SCREENSHOT_DIRECTORY / "review.png", optimize=True)
    user.quit()


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as temporary_directory:
        main(Path(temporary_directory))
