"""Remedies for errors and findings, in terms of command-line options and dataset files."""

from dcclnet_core.config.pretrained import MOBILENET_WEIGHTS, SWIN_WEIGHTS
from dcclnet_core.messages import Hint

_DECLARE_CLASSES_CLAUSE = "list each class under 'classes:' in a dataset YAML"


class ErrorHint(Hint):
    """A remedy to pass as a message parameter. Slicer substitutes its own text for each, by member name."""

    RESUME_TRAINING = "Continue with --resume."
    INCREASE_TIME_BUDGET = "Increase --minutes."
    REDUCE_MEMORY_USAGE = (
        "Close other programs and continue with --resume, or start a new run with a smaller "
        "--set labeled_batch, unlabeled_batch, size or window."
    )
    STABILIZE_TRAINING = "Start a new run with a lower --set learning_rate, or with --set precision=float32."
    SELECT_OTHER_DEVICE = "Use --device auto, or install a torch build for it."
    PROVIDE_VIT_WEIGHTS = (
        f"Download model.safetensors from https://huggingface.co/timm/{SWIN_WEIGHTS.model_name} on any computer "
        "and pass its path with --set vit_weights=FILE, or start without pretraining with --set vit_weights=random."
    )
    PROVIDE_ENCODER_WEIGHTS = (
        f"Download model.safetensors from https://huggingface.co/timm/{MOBILENET_WEIGHTS.model_name} on any computer "
        "and pass its path with --set encoder_weights=FILE."
    )
    PROVIDE_VALID_MODEL = "Specify the model.safetensors that training wrote, or its run directory."

    MATCH_WARM_START_NETWORK = "Use the --recipe and settings that it was trained with, or omit --from."
    AVOID_WARM_START_LEAKAGE = "Omit --from, or choose other patients. If they are other people, correct 'patient:'."
    PROVIDE_SOURCE_RUN = (
        "Set --from to the run directory that created it. If it is from elsewhere, exclude those cases, "
        "and score them with segment and evaluate."
    )
    RELEASE_HELD_OUT_PATIENT = "To train on it, start a new run without --from and --project."
    LABEL_MORE_PATIENTS = "Label another patient, and train again."

    ADD_LABELS = "Name each label like its scan, and pass their directory with --labels."
    RESOLVE_AMBIGUOUS_PAIRING = "Keep one, or list the pairs in a dataset YAML."
    RESOLVE_UNPAIRED_LABEL = "Rename or remove it, or list the pairs in a dataset YAML."
    ACCEPT_PREDICTIONS_AS_LABELS = "To accept them as labels, list the pairs in a dataset YAML."
    USE_DATASET_FILE = "To use its roles, patients and options, pass that file instead of the directory."
    ASSIGN_HELD_OUT_ROLE = "If you will score them, assign them that role in a dataset YAML."
    KEEP_PATIENT_IN_ONE_SPLIT = "Keep each patient in one split, or correct 'patient:'."
    DECLARE_CLASS_NAMES = f"To match names to label values, {_DECLARE_CLASSES_CLAUSE}, as in '1: liver'."
    IMPORT_SLICER_SCENES = (
        "In Slicer's DCCLNet module, press Add folder to list their scans, and Export to use them here."
    )
    ADD_MISSING_MODALITY = "Add the missing one, or exclude this scan."
    PROVIDE_ALL_MODALITIES = (
        "Name them like x_0000 and x_0001, with none missing, or list them under 'image:' in a dataset YAML."
    )
    SPECIFY_LABEL_FRAME = (
        "If it annotates one frame, end its name like _frame12_gt, or set 'frame:' in a dataset YAML. "
        "Frames count from 1 here, and from 0 in Slicer. "
        "If the frames are MR sequences, use --fourth-axis sequences."
    )
    USE_SCAN_HEADER = "If it was annotated on this scan and only its header is wrong, use --label-header scan."
    SPECIFY_SCAN_HEADER = (
        "If the headers are correct, use --scan-header stated. If this scan has the axis order, flips and voxel size "
        "of the labeled scans, use --scan-header labelled. Otherwise export it again with its header."
    )
    SPECIFY_MODALITY = (
        "Exclude the scans that do not belong or, if all are CT in Hounsfield units, use --modality ct. "
        "To normalize each scan by its own values, use --modality other."
    )
    DECLARE_ANNOTATION_COMPLETE = "If it is complete, set 'empty_slices: complete' in a dataset YAML."
    SPECIFY_EMPTY_SLICES = (
        "If they contain no structure, use --empty-slices background; "
        "if they were skipped, use --empty-slices not-drawn."
    )
    CONFIRM_DEFAULT_NAMES = (
        "Rename the segments, map them with --segments OLD=NEW or, if they do match, "
        f"{_DECLARE_CLASSES_CLAUSE}, as in '1: Segment_1'."
    )
    CONFIRM_SIMILAR_NAMES = (
        f"Merge them with --segments OLD=NEW or, if they are distinct classes, {_DECLARE_CLASSES_CLAUSE}."
    )
    SPECIFY_MISSING_STRUCTURES = (
        "If that is absent from the scan, use --missing-structures absent; "
        "if it was not annotated, use --missing-structures not-drawn; if it is spelled another way, rename it."
    )
