cmake_minimum_required(VERSION 3.16.3...3.28.0 FATAL_ERROR)

project(DCCLNetSlicer)

# The publisher fills in the three addresses, here and in DCCLNetSlicer.json. The pictures are in Resources/.
set(EXTENSION_HOMEPAGE "")
set(EXTENSION_ICONURL "")
set(EXTENSION_SCREENSHOTURLS "")
set(EXTENSION_CONTRIBUTORS "The DCCLNetSlicer contributors")
set(EXTENSION_DESCRIPTION "Train a segmentation model from a few outlined scans and many more without outlines, by pointing and clicking. For research use only.")
set(EXTENSION_DEPENDS "PyTorch")
set(EXTENSION_LICENSE_FILE ${CMAKE_CURRENT_SOURCE_DIR}/LICENSE)

find_package(Slicer REQUIRED)
include(${Slicer_USE_FILE})

add_subdirectory(DCCLNetSlicer)

# The engine is installed beside the module. Listed from the module's folder, as ../dcclnet_core, it would be left out.
set(ENGINE_SCRIPTS
  dcclnet_core/__init__.py
  dcclnet_core/api.py
  dcclnet_core/assess.py
  dcclnet_core/check.py
  dcclnet_core/command_line.py
  dcclnet_core/curation/__init__.py
  dcclnet_core/curation/drafting.py
  dcclnet_core/curation/job.py
  dcclnet_core/curation/queue.py
  dcclnet_core/curation/ranking.py
  dcclnet_core/data/__init__.py
  dcclnet_core/data/answers.py
  dcclnet_core/data/appearance.py
  dcclnet_core/data/cache.py
  dcclnet_core/data/cases.py
  dcclnet_core/data/checks.py
  dcclnet_core/data/classes.py
  dcclnet_core/data/contact_sheet.py
  dcclnet_core/data/conventions.py
  dcclnet_core/data/counting.py
  dcclnet_core/data/dataset_file.py
  dcclnet_core/data/dataset_json.py
  dcclnet_core/data/declared_classes.py
  dcclnet_core/data/dicom/__init__.py
  dcclnet_core/data/dicom/attributes.py
  dcclnet_core/data/dicom/completeness.py
  dcclnet_core/data/dicom/directory.py
  dcclnet_core/data/dicom/frame_order.py
  dcclnet_core/data/dicom/geometry.py
  dcclnet_core/data/dicom/lookup.py
  dcclnet_core/data/dicom/parser.py
  dcclnet_core/data/dicom/pixels.py
  dcclnet_core/data/dicom/records.py
  dcclnet_core/data/dicom/series.py
  dcclnet_core/data/dicom/stacks.py
  dcclnet_core/data/draft_fingerprint.py
  dcclnet_core/data/exporting.py
  dcclnet_core/data/familiarity.py
  dcclnet_core/data/folder_dataset.py
  dcclnet_core/data/folders.py
  dcclnet_core/data/formats.py
  dcclnet_core/data/frames.py
  dcclnet_core/data/gaps.py
  dcclnet_core/data/grid.py
  dcclnet_core/data/hdf5_storage.py
  dcclnet_core/data/headers.py
  dcclnet_core/data/intensity.py
  dcclnet_core/data/itk_locale.py
  dcclnet_core/data/label_table.py
  dcclnet_core/data/label_values.py
  dcclnet_core/data/labels.py
  dcclnet_core/data/leaks.py
  dcclnet_core/data/lineage.py
  dcclnet_core/data/listing.py
  dcclnet_core/data/mask_directories.py
  dcclnet_core/data/masks.py
  dcclnet_core/data/measuring.py
  dcclnet_core/data/metaimage_header.py
  dcclnet_core/data/modality.py
  dcclnet_core/data/monai_datastore.py
  dcclnet_core/data/nearby_splits.py
  dcclnet_core/data/nifti_geometry.py
  dcclnet_core/data/nnunet_layout.py
  dcclnet_core/data/nrrd_geometry.py
  dcclnet_core/data/nrrd_header.py
  dcclnet_core/data/orientation.py
  dcclnet_core/data/overlaps.py
  dcclnet_core/data/pairing.py
  dcclnet_core/data/preprocessing.py
  dcclnet_core/data/proposing.py
  dcclnet_core/data/provenance.py
  dcclnet_core/data/read_errors.py
  dcclnet_core/data/reading.py
  dcclnet_core/data/report.py
  dcclnet_core/data/scan_checks.py
  dcclnet_core/data/scans.py
  dcclnet_core/data/sequences.py
  dcclnet_core/data/sides.py
  dcclnet_core/data/signatures.py
  dcclnet_core/data/slicer_segments.py
  dcclnet_core/data/sources.py
  dcclnet_core/data/splits.py
  dcclnet_core/data/storage_convention.py
  dcclnet_core/data/survey.py
  dcclnet_core/data/voxel_stream.py
  dcclnet_core/data/writing.py
  dcclnet_core/demo.py
  dcclnet_core/device.py
  dcclnet_core/errors.py
  dcclnet_core/evaluate.py
  dcclnet_core/inference/__init__.py
  dcclnet_core/inference/destinations.py
  dcclnet_core/inference/finishing.py
  dcclnet_core/inference/inputs.py
  dcclnet_core/inference/job.py
  dcclnet_core/inference/model_file.py
  dcclnet_core/inference/postprocessing.py
  dcclnet_core/inference/predictor.py
  dcclnet_core/inference/segmenter.py
  dcclnet_core/inference/uncertainty.py
  dcclnet_core/jobs/__init__.py
  dcclnet_core/jobs/certificates.py
  dcclnet_core/jobs/downloads.py
  dcclnet_core/jobs/draft_records.py
  dcclnet_core/jobs/files.py
  dcclnet_core/jobs/job_folder.py
  dcclnet_core/jobs/ledger.py
  dcclnet_core/jobs/lock.py
  dcclnet_core/jobs/model_description.py
  dcclnet_core/jobs/project.py
  dcclnet_core/jobs/protocol.py
  dcclnet_core/jobs/remedies.py
  dcclnet_core/jobs/run_folder.py
  dcclnet_core/jobs/scan_usage.py
  dcclnet_core/learning/__init__.py
  dcclnet_core/learning/aiming.py
  dcclnet_core/learning/assessment.py
  dcclnet_core/learning/augmentation.py
  dcclnet_core/learning/batches.py
  dcclnet_core/learning/budget.py
  dcclnet_core/learning/checkpoint.py
  dcclnet_core/learning/clock.py
  dcclnet_core/learning/cross_validation.py
  dcclnet_core/learning/deriving.py
  dcclnet_core/learning/fitting.py
  dcclnet_core/learning/hard_negatives.py
  dcclnet_core/learning/inheriting.py
  dcclnet_core/learning/job.py
  dcclnet_core/learning/launch.py
  dcclnet_core/learning/learner.py
  dcclnet_core/learning/loop.py
  dcclnet_core/learning/muon.py
  dcclnet_core/learning/objective.py
  dcclnet_core/learning/plan.py
  dcclnet_core/learning/preview.py
  dcclnet_core/learning/progress.py
  dcclnet_core/learning/randomness.py
  dcclnet_core/learning/replay.py
  dcclnet_core/learning/request.py
  dcclnet_core/learning/resident.py
  dcclnet_core/learning/restraint.py
  dcclnet_core/learning/result.py
  dcclnet_core/learning/rounds.py
  dcclnet_core/learning/schedules.py
  dcclnet_core/learning/shading.py
  dcclnet_core/learning/sizing.py
  dcclnet_core/learning/starting.py
  dcclnet_core/learning/stopping.py
  dcclnet_core/learning/teaching.py
  dcclnet_core/learning/usage_tracker.py
  dcclnet_core/learning/validation.py
  dcclnet_core/learning/windows.py
  dcclnet_core/measure.py
  dcclnet_core/networks/__init__.py
  dcclnet_core/networks/dcclnet.py
  dcclnet_core/networks/dropout.py
  dcclnet_core/networks/folding.py
  dcclnet_core/networks/hub_download.py
  dcclnet_core/networks/mobile.py
  dcclnet_core/networks/perturbations.py
  dcclnet_core/networks/pretrained.py
  dcclnet_core/networks/swin_unet.py
  dcclnet_core/networks/unet.py
  dcclnet_core/parallel.py
  dcclnet_core/pictures.py
  dcclnet_core/process_state.py
  dcclnet_core/recipes/__init__.py
  dcclnet_core/recipes/loading.py
  dcclnet_core/recipes/settings.py
  dcclnet_core/recipes/weights.py
  dcclnet_core/review.py
  dcclnet_core/scoring/__init__.py
  dcclnet_core/scoring/assessing.py
  dcclnet_core/scoring/draft_summary.py
  dcclnet_core/scoring/faults.py
  dcclnet_core/scoring/held_out.py
  dcclnet_core/scoring/job.py
  dcclnet_core/scoring/markup.py
  dcclnet_core/scoring/methods.py
  dcclnet_core/scoring/metrics.py
  dcclnet_core/scoring/pairs.py
  dcclnet_core/scoring/report.py
  dcclnet_core/scoring/scores.py
  dcclnet_core/scoring/sheet.py
  dcclnet_core/scoring/volumes.py
  dcclnet_core/segment.py
  dcclnet_core/service/__init__.py
  dcclnet_core/service/curation_jobs.py
  dcclnet_core/service/data_jobs.py
  dcclnet_core/service/environment.py
  dcclnet_core/service/handler.py
  dcclnet_core/service/installing.py
  dcclnet_core/service/pip_output.py
  dcclnet_core/service/segmenting.py
  dcclnet_core/service/start.py
  dcclnet_core/service/torch_build.py
  dcclnet_core/service/training_jobs.py
  dcclnet_core/service/weights.py
  dcclnet_core/showcase/__init__.py
  dcclnet_core/showcase/job.py
  dcclnet_core/showcase/phantoms.py
  dcclnet_core/showcase/picture.py
  dcclnet_core/tables.py
  dcclnet_core/train.py
  dcclnet_core/yaml_text.py
  )

set(ENGINE_RESOURCES
  dcclnet_core/py.typed
  dcclnet_core/recipes/auto.yaml
  dcclnet_core/recipes/paper.yaml
  dcclnet_core/requirements.txt
  )

slicerMacroBuildScriptedModule(
  NAME DCCLNetEngine
  SCRIPTS ${ENGINE_SCRIPTS}
  RESOURCES ${ENGINE_RESOURCES}
  )

install(FILES LICENSE DESTINATION ${Slicer_INSTALL_THIRDPARTY_SHARE_DIR} COMPONENT RuntimeLibraries)

include(${Slicer_EXTENSION_GENERATE_CONFIG})
include(${Slicer_EXTENSION_CPACK})
