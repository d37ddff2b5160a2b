"""The configuration of a training run (`run.json`). It is stored before any slow step, so that any run can resume."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

from dcclnet_core.config.pretrained import PRETRAINED_WEIGHTS
from dcclnet_core.config.recipe import Recipe
from dcclnet_core.schemas.cases import Case, Dataset, Role
from dcclnet_core.storage.change_detection.input_files import (
    compute_file_digest,
    is_accessible,
    is_case_unavailable,
    list_case_files,
    replace_case_paths,
)
from dcclnet_core.storage.change_detection.path_relocation import (
    ContentMatcher,
    PathRebase,
    PathRelocator,
    select_sample_files,
)
from dcclnet_core.storage.migrations import migrate
from dcclnet_core.storage.project import Project
from dcclnet_core.storage.run_directory import RunDirectory
from dcclnet_core.storage.run_locator import is_same_round, read_lineage
from dcclnet_core.utils.codec import decode, encode, stored_keys, stored_options

MatcherFactory = Callable[[RunDirectory, Sequence[Case]], ContentMatcher]


@stored_options(ignore_unknown_keys=True)
@stored_keys(
    data_path="data",
    labels_path="labels",
    unlabeled_path="unlabeled",
    dataset_options="answers",
    listed_label_paths="listed_labels",
)
@dataclass(frozen=True)
class DataSource:
    """The arguments of `load_dataset` that produced a run's cases."""

    data_path: Path
    labels_path: Path | None
    unlabeled_path: Path | None
    dataset_options: dict[str, Any]
    listed_label_paths: dict[str, str]
    """The path of each label when it was discovered, by case name. These paths are not relocated."""

    def relocate(self, relocator: PathRelocator) -> "DataSource":
        """Return a copy whose data, labels and unlabeled paths are mapped by `relocator`."""
        return replace(
            self,
            data_path=relocator.relocate_with_data(self.data_path),
            labels_path=relocator.relocate_with_data(self.labels_path) if self.labels_path else None,
            unlabeled_path=relocator.relocate_with_data(self.unlabeled_path) if self.unlabeled_path else None,
        )


@stored_options(ignore_unknown_keys=True)
@stored_keys(
    "recipe",
    "seed",
    "device",
    "dataset",
    parent_model_path="start_from",
    project_directory="project",
    data_source="source",
)
@dataclass(frozen=True)
class RunConfig:
    """The recipe, seed, device and dataset that the user requested for a run."""

    recipe: Recipe
    seed: int
    device: str
    dataset: Dataset
    parent_model_path: Path | None = None
    """The model file to warm-start from, or None."""
    project_directory: Path | None = None
    data_source: DataSource | None = None
    """The origin of the cases. None if they were passed as a `Dataset`, and before format 5."""

    @property
    def weights_paths(self) -> dict[str, Path]:
        """Return the pretrained weights files that the recipe specifies by path, by setting name."""
        settings = (
            weights.setting_name for weights in PRETRAINED_WEIGHTS if self.recipe.get_weights_source(weights) == "file"
        )
        return {setting: Path(getattr(self.recipe, setting)) for setting in settings}

    def save(self, run: RunDirectory) -> None:
        """Write the config into `run`, with its location and sample file digests for finding moved files later."""
        data_paths = [  # test labels are not opened before there is a model
            path
            for case in self.dataset.exclude_role(Role.IGNORED).cases
            for path in (case.source.file_paths if case.role is Role.TEST else list_case_files(case))
        ]
        digests = {}
        for path in (*select_sample_files(data_paths, run.path), self.parent_model_path, *self.weights_paths.values()):
            digest = compute_file_digest(path) if path else None
            if digest:
                digests[str(path)] = digest
        run.write_record(run.config_path, encode(self) | {"location": run.path, "file_digests": digests})

    @classmethod
    def load_metadata(cls, run: RunDirectory, create_voxel_matcher: MatcherFactory | None = None) -> "RunConfig":
        """Load the config, with each path mapped to the file's current location.

        Args:
            run: The run directory.
            create_voxel_matcher: Identifies the data of a moved run from before format 5 by its voxels. With None, file
                names suffice, so the result may be displayed but not computed from. See `data.run_config_loader`.

        Returns:
            The config. Paths of files that cannot be located are unchanged.

        Raises:
            InputError: `run.json` is corrupt, or has a newer format.
        """
        with run.open_record(run.config_path) as stored:
            run_config = decode(cls, migrate("request", stored))
            dataset = replace(run_config.dataset, fourth_axis=None)  # as in `Dataset.from_json`
            run_config = replace(run_config, dataset=dataset)
            relocator = _create_relocator(run, stored)
            digests = stored.get("file_digests")
        if relocator.has_moved:
            matches_content = _create_matcher(run, dataset, digests, create_voxel_matcher)
            run_config = run_config._relocate_data(relocator, matches_content)
        return run_config._relocate_references(run, relocator, digests or {})

    def save_if_moved(self, run: RunDirectory) -> None:
        """Store the new paths if `run` has moved, so that it can be moved again. The caller must hold its lock."""
        with run.open_record(run.config_path) as stored:
            has_moved = _create_relocator(run, stored).has_moved
        if has_moved and not any(map(is_case_unavailable, self.dataset.exclude_role(Role.IGNORED).cases)):
            self.save(run)

    def _relocate_data(self, relocator: PathRelocator, matches_content: ContentMatcher) -> "RunConfig":
        paths = [path for case in self.dataset.cases for path in list_case_files(case)]
        new_paths = relocator.locate_data_files(paths, matches_content)
        cases = tuple(replace_case_paths(case, new_paths) for case in self.dataset.cases)
        data_source = self.data_source.relocate(relocator) if self.data_source else None
        return replace(self, dataset=replace(self.dataset, cases=cases), data_source=data_source)

    def _relocate_references(
        self, run: RunDirectory, relocator: PathRelocator, digests: Mapping[str, str]
    ) -> "RunConfig":
        """Relocate the pretrained weights, the parent model and the project directory."""

        def locate_weights(path: Path) -> Path:
            def is_same_file(candidate: Path) -> bool:
                lineage = read_lineage(RunDirectory(candidate.parent))  # a parent run may have been resumed since
                is_same_run = lineage is not None and lineage.run_directory == str(path.parent)
                return is_same_run or (str(path) in digests and compute_file_digest(candidate) == digests[str(path)])

            return relocator.locate_file(path, is_same_file)

        def contains_round(rounds_path: Path) -> bool:
            lineage = read_lineage(run)
            return any(
                is_same_round(lineage, project_round) for project_round in Project(rounds_path.parent).read_rounds()
            )

        weights: dict[str, Any] = {setting: str(locate_weights(path)) for setting, path in self.weights_paths.items()}
        parent_model_path = locate_weights(self.parent_model_path) if self.parent_model_path else None
        project_directory = None
        if self.project_directory:
            rounds_path = Project(self.project_directory).rounds_path
            project_directory = relocator.locate_file(rounds_path, contains_round).parent
        return replace(
            self,
            recipe=replace(self.recipe, **weights),
            parent_model_path=parent_model_path,
            project_directory=project_directory,
        )


def _create_relocator(run: RunDirectory, stored: Mapping[str, Any]) -> PathRelocator:
    if "location" in stored:
        return PathRelocator(stored["location"], run.path)
    lineage = read_lineage(run)  # formats 3 and 4 store the location in the lineage
    return PathRelocator(lineage.run_directory if lineage else None, run.path)


def _create_matcher(
    run: RunDirectory, dataset: Dataset, digests: Mapping[str, str] | None, create_voxel_matcher: MatcherFactory | None
) -> ContentMatcher:
    if digests is None and create_voxel_matcher:
        return create_voxel_matcher(run, dataset.cases)

    def matches_content(files: Sequence[Path], rebase: PathRebase) -> bool:
        if digests is None:
            return any(is_accessible(rebase.apply(path)) for path in files)
        sample_paths = (path for path in files if str(path) in digests)
        return any(compute_file_digest(rebase.apply(path)) == digests[str(path)] for path in sample_paths)

    return matches_content
