"""Format the outcome of a training run for the Train panel."""

from dcclnet_core.schemas.scan_usage import ScanUsage
from DCCLNetSlicerLib.app.messages import format_engine_message
from DCCLNetSlicerLib.logic.run_store import RunState, TrainingRun
from DCCLNetSlicerLib.presenters.base import StatusMessage

_RESUME_NOTE = " Resume continues with the scans, outlines and roles that it began with; Train uses later changes."


def create_run_summary(run: TrainingRun) -> StatusMessage | None:
    """Describe how `run` ended, with its scores and warnings. Return None while it is active."""
    if run.state is RunState.RUNNING:
        return None
    if run.state is RunState.FAILED:
        cause = format_engine_message(run.response["error"], run.load_display_names())
        return StatusMessage(f"Training failed. {cause}", "error")
    resume_note = _RESUME_NOTE if run.can_resume else ""
    if run.state is RunState.CANCELLED:
        return StatusMessage(f"Cancelled.{resume_note}")
    final_event = run.history.final_event
    if not final_event or run.state is RunState.INTERRUPTED:
        cause = "The computer was shut down or ran out of memory, or Python ended."
        return StatusMessage(f"Training was interrupted. {cause}{resume_note}", "warning")

    if run.state is RunState.FINISHED:
        sentences = ["Finished."]
    else:
        sentences = [f"Stopped at {run.history.progress:.0%}. The model can be used.{resume_note}"]
    if usage := ScanUsage.from_json(final_event.get("usage")):
        sentences.append(str(usage))
    if final_event["undertrained"]:
        sentences.append("The model is undertrained: it cannot yet segment its training scans. Choose more minutes.")
    if summaries := run.load_evaluation_summaries():
        sentences.append(f"Dice {summaries[0].dice_text_with_status}, where 1 is a perfect match.")
    display_names = run.load_display_names() if run.history.warnings else {}
    warnings = [format_engine_message(warning, display_names) for warning in dict.fromkeys(run.history.warnings)]
    text = "\n".join((" ".join(sentences), *warnings))
    return StatusMessage(text, "warning" if final_event["undertrained"] or warnings else "good")
