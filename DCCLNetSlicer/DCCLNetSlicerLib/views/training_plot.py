"""The plot of a run's loss and validation Dice curves, with a preview of its current prediction."""

from itertools import pairwise
from pathlib import Path
from typing import Any

import qt

from DCCLNetSlicerLib.logic.training_history import Curve, TrainingHistory
from DCCLNetSlicerLib.views.widgets import COLOR_BY_LEVEL, create_hbox, create_label, create_vbox, format_tooltip

# Lengths are in device-independent pixels.
_PLOT_HEIGHT = 130
_MIN_PLOT_WIDTH = 50
_PLOT_MARGIN = 3
_LEGEND_PADDING = 5
_LEGEND_SPACING = 16
_CURVE_LINE_WIDTH = 2
_MAX_CURVE_POINTS = 300
_LOSS_COLOR = "#3b82d6"


class TrainingPlot:
    """Draws the training curves and shows the preview image next to them."""

    def __init__(self) -> None:
        self.curves_label = qt.QLabel()
        self.curves_label.setSizePolicy(qt.QSizePolicy.Ignored, qt.QSizePolicy.Fixed)
        self.curves_label.setFixedHeight(_PLOT_HEIGHT + self.curves_label.fontMetrics().height() + _LEGEND_PADDING + 1)
        self.curves_label.setToolTip(
            format_tooltip(
                "Loss is the model's error on the scans that it trains on; it should fall.\n"
                "Dice is its agreement with your outlines on the validation scans; 1 is perfect."
            )
        )
        self.preview_label = qt.QLabel()
        self.preview_label.setMinimumWidth(_PLOT_HEIGHT)
        self.preview_label.setFixedHeight(_PLOT_HEIGHT)
        self.preview_label.setAlignment(qt.Qt.AlignCenter)
        self.preview_label.setStyleSheet("background: black")
        self.preview_label.setToolTip("The model's current prediction for one slice.")
        caption = create_label("Current prediction", word_wrap=False)
        caption.setAlignment(qt.Qt.AlignCenter)
        self.widget = create_hbox(
            self.curves_label, create_vbox(caption, self.preview_label), stretch_widget=self.curves_label
        )
        self._curves_change_token: object = None
        self._preview_change_token: object = None

    def update_plot(self, history: TrainingHistory, preview_path: Path) -> None:
        """Redraw the curves of `history` and reload the image at `preview_path`, each only if it has changed."""
        curves_token = (id(history), len(history.loss_curve), len(history.dice_curve), self.curves_label.width)
        if curves_token != self._curves_change_token:
            self._curves_change_token = curves_token
            self.curves_label.setPixmap(self._draw_curves(history))
        preview_token = (preview_path, preview_path.stat().st_mtime_ns) if preview_path.exists() else None
        if preview_token != self._preview_change_token:
            self._preview_change_token = preview_token
            self.preview_label.setPixmap(self._load_preview(preview_path) if preview_token else qt.QPixmap())

    def _load_preview(self, preview_path: Path) -> Any:
        pixel_ratio = self.preview_label.devicePixelRatioF()
        size = round(_PLOT_HEIGHT * pixel_ratio)
        image = qt.QImage(str(preview_path))  # QPixmap would return its cached copy of the file.
        pixmap = qt.QPixmap.fromImage(image.scaled(size, size, qt.Qt.KeepAspectRatio, qt.Qt.SmoothTransformation))
        pixmap.setDevicePixelRatio(pixel_ratio)
        return pixmap

    def _draw_curves(self, history: TrainingHistory) -> Any:
        width = max(self.curves_label.width, _MIN_PLOT_WIDTH)
        height = self.curves_label.height
        pixel_ratio = self.curves_label.devicePixelRatioF()
        pixmap = qt.QPixmap(round(width * pixel_ratio), round(height * pixel_ratio))
        pixmap.setDevicePixelRatio(pixel_ratio)
        pixmap.fill(qt.QColor(0, 0, 0, 0))
        metrics = self.curves_label.fontMetrics()
        legend_height = metrics.height() + _LEGEND_PADDING
        plot_width = width - 2 * _PLOT_MARGIN
        plot_height = height - legend_height - 2 * _PLOT_MARGIN
        plot_bottom = height - _PLOT_MARGIN
        max_loss = max((loss for _, loss in history.loss_curve), default=1) or 1
        painter = qt.QPainter()
        painter.begin(pixmap)
        try:
            painter.setRenderHint(qt.QPainter.Antialiasing, True)
            painter.setFont(self.curves_label.font)
            painter.setPen(qt.QColor(128, 128, 128, 110))
            # The half-pixel offset keeps the antialiased frame one pixel wide.
            painter.drawRect(qt.QRectF(0.5, legend_height + 0.5, width - 1, height - legend_height - 1))
            legend_x = 0
            for name, curve, max_value, color in (
                ("Loss", history.loss_curve, max_loss, _LOSS_COLOR),
                ("Validation Dice", history.dice_curve, 1, COLOR_BY_LEVEL["good"]),
            ):
                if not curve:
                    continue
                painter.setPen(qt.QPen(qt.QBrush(qt.QColor(color)), _CURVE_LINE_WIDTH))
                _, latest_value = curve[-1]
                legend_text = f"{name} {latest_value:.2f}"
                painter.drawText(legend_x, metrics.ascent(), legend_text)
                legend_x += metrics.horizontalAdvance(legend_text) + _LEGEND_SPACING
                points = [
                    qt.QPointF(_PLOT_MARGIN + progress * plot_width, plot_bottom - value / max_value * plot_height)
                    for progress, value in _downsample_curve(curve)
                ]
                if len(points) == 1:  # A line of zero length is drawn as a dot.
                    points.append(points[0])
                for start, end in pairwise(points):
                    painter.drawLine(start, end)
        finally:
            painter.end()
        return pixmap


def _downsample_curve(curve: Curve) -> Curve:
    """Return evenly spaced points of a non-empty curve, always including the last."""
    stride = len(curve) // _MAX_CURVE_POINTS + 1
    return [*curve[:-1:stride], curve[-1]]
