"""Discover test labels that were added to a run's data source, or whose path or options changed, after training."""

from dataclasses import replace

from dcclnet_core.data.discovery.loader import load_dataset
from dcclnet_core.errors import InputError
from dcclnet_core.schemas import filenames
from dcclnet_core.schemas.cases import Role
from dcclnet_core.storage.change_detection.input_files import is_accessible
from dcclnet_core.storage.run_config import RunConfig
from dcclnet_core.storage.run_directory import RunDirectory


def update_test_labels(run: RunDirectory) -> None:
    """Store in the run's configuration the label path and options that its data source now lists for each test case.

    Nothing changes if the data source is missing or invalid.

    Args:
        run: The run to update. The caller must not hold its lock.

    Raises:
        InputError: The run's configuration is unreadable, or an update is needed and another process holds the lock.
    """
    run_config = RunConfig.load_metadata(run)  # Formats whose migration needs voxels record no data source.
    source = run_config.data_source
    test_cases = [case for case in run_config.dataset.cases if case.role is Role.TEST]
    if not (source and test_cases):
        return
    has_all_labels = all(case.label_path and is_accessible(case.label_path) for case in test_cases)
    is_dataset_file = source.data_path.suffix.lower() in filenames.YAML_EXTENSIONS
    if has_all_labels and not is_dataset_file:  # Listing a directory can be slow.
        return
    try:
        source_dataset = load_dataset(
            source.data_path, source.labels_path, source.unlabeled_path, **source.dataset_options
        )
    except InputError:  # The run's stored cases remain valid without the source.
        return

    source_cases = {(case.image_path, case.frame_number): case for case in source_dataset.cases}
    listed_label_paths = dict(source.listed_label_paths)
    updated_cases = {}
    for case in test_cases:
        source_case = source_cases.get((case.image_path, case.frame_number))
        if not (source_case and source_case.label_path):
            continue
        # A copy of a dataset file with absolute paths still lists the original labels, which is not a change.
        known_label_paths = (str(case.label_path), listed_label_paths.get(case.name))
        if case.label_path and str(source_case.label_path) in known_label_paths:
            # The model's class names are fixed, so a later rename must not apply to its references.
            options = replace(source_case.options, segments=case.options.segments, value_names=case.options.value_names)
            updated_cases[case.name] = replace(case, options=options)
        else:
            updated_cases[case.name] = replace(case, label_path=source_case.label_path, options=source_case.options)
            listed_label_paths[case.name] = str(source_case.label_path)

    cases = tuple(updated_cases.get(case.name, case) for case in run_config.dataset.cases)
    dataset = replace(run_config.dataset, cases=cases)
    if dataset != run_config.dataset:
        updated_source = replace(source, listed_label_paths=listed_label_paths)
        with run.acquire_lock():
            replace(run_config, dataset=dataset, data_source=updated_source).save(run)
