from pathlib import Path

from dcclnet_core.utils.atomic_io import JsonLinesReader, append_json_line, read_json_lines, write_bytes_atomically

from support import REPOSITORY_ROOT, run_python


def test_atomic_write_retries_after_permission_errors(tmp_path, monkeypatch):
    pending_errors = [PermissionError(), PermissionError()]
    original_replace = Path.replace

    def replace_or_fail(source, target):
        if pending_errors:
            raise pending_errors.pop()
        return original_replace(source, target)

    monkeypatch.setattr(Path, "replace", replace_or_fail)
    write_bytes_atomically(tmp_path / "file", b"new")
    assert [path.read_bytes() for path in tmp_path.iterdir()] == [b"new"]


def test_append_json_line_isolates_a_truncated_line(tmp_path):
    (tmp_path / "events").write_bytes(b'{"step": 1}\n{"ste')
    append_json_line(tmp_path / "events", {"step": 2})
    assert list(read_json_lines(tmp_path / "events")) == [{"step": 1}, {"step": 2}]


def test_modules_shared_with_slicer_import_without_site_packages():
    module_names = [
        ".".join(path.relative_to(REPOSITORY_ROOT).with_suffix("").parts)
        for package in ("utils", "schemas", "downloads", "storage")
        for path in (REPOSITORY_ROOT / "dcclnet_core" / package).rglob("[!_]*.py")
    ]
    assert run_python("-S", "-c", f"import {', '.join(module_names)}") == (0, "")


def test_json_lines_reader_yields_each_complete_record_once(tmp_path):
    reader = JsonLinesReader(tmp_path / "events")
    steps_per_read = [list(reader.read_new_records())]
    for chunk in (b'{"step": 1}\n{"st', b'ep": 2}', b'\n{"step": 3}\n', b""):
        with (tmp_path / "events").open("ab") as file:
            file.write(chunk)
        steps_per_read.append([record["step"] for record in reader.read_new_records()])
    assert steps_per_read == [[], [1], [2], [3], []]
