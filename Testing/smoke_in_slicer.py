"""Run the module's self-test inside the Slicer application. Press Set up once beforehand.

Slicer --testing --no-splash --additional-module-paths DCCLNetSlicer --python-script Testing/smoke_in_slicer.py
"""

import slicer

slicer.util.selectModule("DCCLNetSlicer")
slicer.selfTests["DCCLNetSlicer"]()
