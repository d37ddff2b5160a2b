"""The content, escaping and anonymity of the HTML report."""

from html.parser import HTMLParser

from dcclnet_core import api
from dcclnet_core.data.synthetic import create_phantom
from dcclnet_core.storage.evaluation_summary import EvaluationSummary
from dcclnet_core.storage.run_directory import RunDirectory

from support import SMALL_SETTINGS, save_dataset, save_image, save_segmentation

MARKUP_CLASS_NAME = "<img src=x onerror=alert(1)>"


class ParsedReport(HTMLParser):
    def __init__(self, path):
        super().__init__()
        self.source = path.read_text(encoding="utf-8")
        self.tags = []
        self.text = ""
        self.feed(self.source)

    def handle_starttag(self, name, attributes):
        self.tags.append((name, dict(attributes)))

    def handle_data(self, text):
        self.text += f"{text} "


def test_report_is_complete_self_contained_and_anonymous_by_default(trained_run, tmp_path):
    cases = []
    for seed, role in zip((0, 1, 10, 11, 12), ["labelled"] * 2 + ["test"] * 3, strict=True):
        voxels, labels, grid = create_phantom(seed)
        scan = save_image(grid.create_image(voxels), tmp_path / "Müller" / f"Müller{seed}.nrrd")
        label = save_segmentation(
            scan.with_suffix(".seg.nrrd"),
            grid.create_image(labels),
            [("organ", 1), ("lesion", 2), (MARKUP_CLASS_NAME, 3)],
        )
        cases.append({"image": scan, "label": label, "role": role, "patient": f"<b>Müller {seed}"})
    run = RunDirectory(tmp_path / "Müller run")
    api.train(
        save_dataset(tmp_path / "data.yaml", cases),
        out=run.path,
        steps=20,
        settings=SMALL_SETTINGS,
        start_from=trained_run.model,
    )
    named_report = ParsedReport(api.assess(run.path, names=True).report)
    anonymous_report = ParsedReport(run.report_path)
    assert "Müller" not in anonymous_report.source
    assert str(tmp_path) not in named_report.source
    assert "<b>Müller 10" in named_report.text
    for report in (anonymous_report, named_report):
        sources = [attributes[key] for _, attributes in report.tags for key in ("src", "href") if key in attributes]
        assert len(sources) == 3
        assert all(source.startswith("data:image/jpeg") for source in sources)
        assert not {"script", "link", "b"} & {name for name, _ in report.tags}
        assert "url(" not in report.source
        expected_texts = (
            MARKUP_CLASS_NAME,
            "Best:",
            "Median:",
            "Worst:",
            "Loss",
            "Labeled",
            "2 scans of 2 patients",
            "from an earlier model",
        )
        assert all(text in report.text for text in (*expected_texts, EvaluationSummary.load_preferred(run).summary))
