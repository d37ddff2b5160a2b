import inspect
import io
import json
import re
import shlex
import sys
import tomllib
from importlib.metadata import EntryPoint

import pytest
from PIL import Image

from dcclnet_core import __main__ as dispatcher
from dcclnet_core import __version__, api, check, evaluate, segment, train
from dcclnet_core.cli import defaults
from dcclnet_core.cli.progress_bar import display_events
from dcclnet_core.schemas.events import Event
from dcclnet_core.workflows import cross_validate

from support import REPOSITORY_ROOT, TINY_CLI_OPTIONS, run_python, start_python


def call_main(command, *arguments):
    return command.main([str(argument) for argument in arguments])


class FakeTerminal(io.StringIO):
    def isatty(self):
        return True

    def get_visible_lines(self):
        """Return the lines that a terminal displays, where a carriage return moves the cursor to column 0."""
        visible_lines = []
        for line in self.getvalue().split("\n"):
            visible_text = ""
            for fragment in line.split("\r"):
                visible_text = fragment + visible_text[len(fragment) :]
            visible_lines.append(visible_text.rstrip())
        return visible_lines


def attach_terminal(monkeypatch):
    terminal = FakeTerminal()
    monkeypatch.setenv("COLUMNS", "80")
    monkeypatch.setattr(sys, "stdout", terminal)
    return terminal


def get_help_text(capsys, command, *arguments):
    with pytest.raises(SystemExit, match="0"):
        call_main(command, *arguments, "--help")
    return capsys.readouterr().out


def test_check_train_resume_segment_and_evaluate_in_sequence_on_a_terminal(
    mutable_phantom_dataset, tmp_path, monkeypatch
):
    terminal = attach_terminal(monkeypatch)
    mutable_phantom_dataset.unlink()
    scans = mutable_phantom_dataset.parent / "scans"
    labels = mutable_phantom_dataset.parent / "labels"
    run = tmp_path / "run"
    assert call_main(check, scans, "--labels", labels, "--json", tmp_path / "check.json") == 0
    report = json.loads((tmp_path / "check.json").read_bytes())
    assert (report["version"], report["can_train"], len(report["cases"])) == (1, True, 6)
    expected_class_names = ["organ", "lesion", "vessel"]
    assert [label_class["name"] for label_class in report["classes"]] == expected_class_names
    assert list(report["cases"][0]["voxels"]) == expected_class_names

    assert call_main(train, scans, "--labels", labels, "--out", run, "--steps", 3, "--seed", 0, *TINY_CLI_OPTIONS) == 0
    assert call_main(train, "--resume", run) == 0
    assert call_main(segment, run, scans, "--out", tmp_path / "results") == 0
    assert call_main(evaluate, tmp_path / "results", labels, "--voxels", "--json", tmp_path / "scores.json") == 0
    scores = json.loads((tmp_path / "scores.json").read_bytes())
    assert (scores["unit"], len(scores["scores"])) == ("voxels", 18)
    assert list(scores["class_means"]) == expected_class_names

    output = terminal.getvalue()
    visible_lines = terminal.get_visible_lines()
    assert "seed 0" in output
    assert re.search(r"Training  33%\|.*step 1, .* left, loss", output)
    assert re.search(r"Segmenting  50%\|.*3/6 scans", output)
    assert not any("%|" in line or line.startswith("Step 1 (") for line in visible_lines)
    assert len([line for line in visible_lines if re.match(r"\[\d/6\] ", line)]) == 6


def test_invalid_input_exits_with_status_2_and_a_message(phantom_dataset, tmp_path, capsys):
    (tmp_path / "file").write_text("user content")
    output_arguments = ["--out", tmp_path / "run"]
    for command, arguments, expected_message in [
        (train, [phantom_dataset], "Specify DATA and --out"),
        (train, [tmp_path / "missing", *output_arguments], "missing does not exist"),
        (train, [phantom_dataset, *output_arguments, "--recipe", "papre"], "Did you mean 'paper'"),
        (train, [phantom_dataset, *output_arguments, "--set", "vit"], "KEY=VALUE"),
        (train, [phantom_dataset, *output_arguments, "--device", "gpu"], "Unknown device"),
        (train, [phantom_dataset, "--out", tmp_path / "file" / "run"], "Cannot use"),
        (train, ["--resume", tmp_path], "contains no run"),
        (train, ["--resume", tmp_path, "--steps", 5], "keeps its data and settings, so --steps cannot"),
        (train, [tmp_path, "--resume", tmp_path, "--from", tmp_path], "so DATA and --from cannot"),
        (check, [phantom_dataset, "--json", tmp_path / "file"], "Specify another path for --json"),
        (segment, [tmp_path / "file", phantom_dataset.parent, *output_arguments], "not a DCCLNet model"),
        (evaluate, [tmp_path / "missing", tmp_path], "missing does not exist"),
    ]:
        assert call_main(command, *arguments) == 2, arguments
        assert expected_message in capsys.readouterr().err
    assert [path.read_text() for path in tmp_path.iterdir()] == ["user content"]


def test_check_exits_with_status_2_and_still_writes_its_findings(tmp_path):
    (tmp_path / "broken.nii").write_text("?")
    assert call_main(check, tmp_path, "--json", tmp_path / "check.json") == 2
    finding = json.loads((tmp_path / "check.json").read_bytes())["findings"][0]
    assert (finding["code"], finding["case"], finding["choices"]) == ("unreadable-scan", "broken", [])


def test_json_replaces_only_an_earlier_report(phantom_dataset, tmp_path):
    (tmp_path / "dataset.json").write_text('{"labels": {}}')
    statuses = [
        call_main(check, phantom_dataset, "--json", tmp_path / name)
        for name in ("new.json", "new.json", "dataset.json")
    ]
    assert statuses == [0, 0, 2]
    assert (tmp_path / "dataset.json").read_text() == '{"labels": {}}'


def test_a_closed_pipe_does_not_terminate_the_command(phantom_dataset, tmp_path):
    process = start_python("-m", "dcclnet_core.check", phantom_dataset, "--json", tmp_path / "check.json")
    process.stdout.close()
    assert process.wait() == 0 and (tmp_path / "check.json").exists()


def test_check_and_evaluate_do_not_import_torch(phantom_dataset):
    labels = str(phantom_dataset.parent / "labels")
    script = (
        "import sys; from dcclnet_core import __main__, check, evaluate;"
        "assert not {'numpy', 'SimpleITK', 'tqdm'} & sys.modules.keys();"
        f"assert check.main([{str(phantom_dataset)!r}]) == evaluate.main([{labels!r}] * 2) == 0;"
        "assert 'torch' not in sys.modules"
    )
    status, output = run_python("-c", script)
    assert status == 0, output


def test_demo_segments_held_out_phantoms_offline_and_writes_a_figure(tmp_path):
    status, output = run_python(
        "-m", "dcclnet_core.demo", "--out", tmp_path / "demo", HF_HUB_OFFLINE="1", HF_HUB_CACHE=str(tmp_path / "empty")
    )
    assert status == 0, output
    assert float(re.search(r"did not train on: ([\d.]+)", output)[1]) > 0.9
    assert len(Image.open(tmp_path / "demo" / "demo.png").getcolors(2**24)) > 300


def test_documented_python_example_runs(phantom_dataset, tmp_path, monkeypatch, capsys):
    (example,) = re.findall(
        r"```python\n(.*?)```", (REPOSITORY_ROOT / "docs" / "python.md").read_text(encoding="utf-8"), re.DOTALL
    )
    for name, directory_name in {
        "scans": "scans",
        "labels": "labels",
        "new-scans": "scans",
        "new-labels": "labels",
    }.items():
        example = example.replace(f'"{name}"', repr(str(phantom_dataset.parent / directory_name)))
    monkeypatch.chdir(tmp_path)
    exec(example.replace("minutes=5", "steps=2"), {})
    assert 0 <= float(capsys.readouterr().out.split()[-1]) <= 1


def test_console_script_lists_the_commands_and_prints_the_version(capsys):
    scripts = tomllib.loads((REPOSITORY_ROOT / "pyproject.toml").read_text())["project"]["scripts"]
    assert EntryPoint("dcclnet", scripts["dcclnet"], "console_scripts").load() is dispatcher.main
    help_text = get_help_text(capsys, dispatcher)
    assert re.findall(r"^    (\w+)", help_text, re.MULTILINE) == list(dispatcher.MODULE_BY_COMMAND)
    with pytest.raises(SystemExit, match="0"):
        dispatcher.main(["--version"])
    assert capsys.readouterr().out == f"dcclnet {__version__}\n"


def test_dispatcher_exits_with_status_2_for_invalid_arguments(capsys):
    for arguments, expected_usage in [
        ([], "dcclnet [-h]"),
        (["trian"], "dcclnet [-h]"),
        (["demo", "-x"], "dcclnet demo"),
    ]:
        with pytest.raises(SystemExit, match="2"):
            dispatcher.main(arguments)
        assert capsys.readouterr().err.startswith(f"usage: {expected_usage}")
    assert dispatcher.main(["train"]) == 2
    assert "Specify DATA and --out" in capsys.readouterr().err


def test_usage_line_shows_the_module_invocation(capsys):
    status, output = run_python("-m", "dcclnet_core", "train", "--help")
    assert status == 0 and output.startswith("usage: python -m dcclnet_core train ")
    assert get_help_text(capsys, train).startswith("usage: python -m dcclnet_core.train ")


@pytest.mark.parametrize("command_name", dispatcher.MODULE_BY_COMMAND)
def test_help_has_examples_that_the_parser_accepts(command_name, capsys, monkeypatch):
    examples = get_help_text(capsys, dispatcher, command_name).split("examples:\n")[1].splitlines()
    module = dispatcher.MODULE_BY_COMMAND[command_name]
    monkeypatch.setattr(module, "run_command", lambda parser, handler, argv, **options: parser.parse_args(argv))
    assert examples
    for example in examples:
        assert example.startswith(f"  dcclnet {command_name} ")
        dispatcher.main(shlex.split(example)[1:])


def test_help_states_the_defaults_of_the_api(capsys):
    for command_name, option, function, parameter_name in [
        ("train", "--recipe", api.train, "recipe"),
        ("train", "--seed", api.train, "seed"),
        ("train", "--device", api.train, "device"),
        ("segment", "--format", api.segment, "output_format"),
        ("evaluate", "--empty-slices", api.evaluate, "empty_slices"),
        ("review", "--count", api.suggest, "count"),
    ]:
        option_help = get_help_text(capsys, dispatcher, command_name).split(f"\n  {option} ")[1].split("\n  --")[0]
        expected_default = inspect.signature(function).parameters[parameter_name].default
        assert f"(default: {expected_default})" in " ".join(option_help.split())
    assert defaults.DEFAULT_MAX_FOLD_COUNT == cross_validate._MAX_FOLD_COUNT
    assert f'"{defaults.DEFAULT_DEMO_DIRECTORY}"' in inspect.getsource(inspect.getmodule(api.demo))


def test_progress_is_printed_as_lines_when_output_is_not_a_terminal(capsys):
    with display_events() as on_event:
        for event_kind in ("progress", "checkpoint", "drafted", "fold"):
            on_event(Event(event_kind, event_kind, {"step": 1, "progress": 0.5}))
    assert capsys.readouterr() == ("progress\nfold\n", "")


@pytest.mark.parametrize(
    ("event_kind", "expected_lines", "expected_bar"),
    [("drafted", ["Warning"], "Drafting  25%|"), ("fold", ["Message", "Warning"], "Cross-validating  25%|")],
)
def test_messages_print_above_the_bar_and_an_interrupt_erases_it(event_kind, expected_lines, expected_bar, monkeypatch):
    terminal = attach_terminal(monkeypatch)
    with pytest.raises(KeyboardInterrupt), display_events() as on_event:
        on_event(Event(event_kind, "Message", {"progress": 0.25}))
        on_event(Event("warning", "Warning"))
        *message_lines, bar_line = terminal.get_visible_lines()
        assert message_lines == expected_lines and bar_line.startswith(expected_bar)
        raise KeyboardInterrupt
    assert terminal.get_visible_lines() == [*expected_lines, ""]
