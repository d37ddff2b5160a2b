set(MODULE_SCRIPTS
  DCCLNetSlicer.py
  DCCLNetSlicerLib/__init__.py
  DCCLNetSlicerLib/activity.py
  DCCLNetSlicerLib/adding.py
  DCCLNetSlicerLib/answering.py
  DCCLNetSlicerLib/checking.py
  DCCLNetSlicerLib/dicom_database.py
  DCCLNetSlicerLib/engine.py
  DCCLNetSlicerLib/history.py
  DCCLNetSlicerLib/home.py
  DCCLNetSlicerLib/host.py
  DCCLNetSlicerLib/installation.py
  DCCLNetSlicerLib/job.py
  DCCLNetSlicerLib/joining.py
  DCCLNetSlicerLib/models.py
  DCCLNetSlicerLib/presenters/__init__.py
  DCCLNetSlicerLib/presenters/base.py
  DCCLNetSlicerLib/presenters/data.py
  DCCLNetSlicerLib/presenters/outcome.py
  DCCLNetSlicerLib/presenters/segment.py
  DCCLNetSlicerLib/presenters/setup.py
  DCCLNetSlicerLib/presenters/train.py
  DCCLNetSlicerLib/runs.py
  DCCLNetSlicerLib/saved_scenes.py
  DCCLNetSlicerLib/scene/__init__.py
  DCCLNetSlicerLib/scene/bundles.py
  DCCLNetSlicerLib/scene/case_list.py
  DCCLNetSlicerLib/scene/display.py
  DCCLNetSlicerLib/scene/grids.py
  DCCLNetSlicerLib/scene/loaded_scan.py
  DCCLNetSlicerLib/scene/loading.py
  DCCLNetSlicerLib/scene/nodes.py
  DCCLNetSlicerLib/scene/pairing.py
  DCCLNetSlicerLib/scene/sequences.py
  DCCLNetSlicerLib/scene/writing.py
  DCCLNetSlicerLib/segmenting.py
  DCCLNetSlicerLib/self_test.py
  DCCLNetSlicerLib/staging.py
  DCCLNetSlicerLib/viewing.py
  DCCLNetSlicerLib/views/__init__.py
  DCCLNetSlicerLib/views/case_table.py
  DCCLNetSlicerLib/views/controls.py
  DCCLNetSlicerLib/views/data.py
  DCCLNetSlicerLib/views/dialogs.py
  DCCLNetSlicerLib/views/findings.py
  DCCLNetSlicerLib/views/merging.py
  DCCLNetSlicerLib/views/plot.py
  DCCLNetSlicerLib/views/row_editor.py
  DCCLNetSlicerLib/views/segment.py
  DCCLNetSlicerLib/views/setup.py
  DCCLNetSlicerLib/views/train.py
  DCCLNetSlicerLib/wording.py
  DCCLNetSlicerLib/workbench.py
  )

set(MODULE_RESOURCES
  Resources/Icons/DCCLNetSlicer.svg
  )

slicerMacroBuildScriptedModule(
  NAME DCCLNetSlicer
  SCRIPTS ${MODULE_SCRIPTS}
  RESOURCES ${MODULE_RESOURCES}
  WITH_GENERIC_TESTS
  )

if(BUILD_TESTING)
  slicer_add_python_unittest(SCRIPT DCCLNetSlicer.py)
endif()
