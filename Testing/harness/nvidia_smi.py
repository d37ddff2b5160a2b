"""A fake of NVIDIA's nvidia-smi."""


def write_nvidia_smi(directory, driver_version, capabilities):
    """Write an executable that responds to `--query-gpu` queries.

    `capabilities` maps each GPU's name to its compute capability, or to None if nvidia-smi predates that field.
    """
    fields = {"name": capabilities, "driver_version": [driver_version] * len(capabilities)}
    if all(capabilities.values()):
        fields["compute_cap"] = capabilities.values()
    lines = ["#!/bin/sh", 'case "$1" in']
    for field, values in fields.items():
        quoted_values = " ".join(f"'{value}'" for value in values)
        lines.append(f"--query-gpu={field}) printf '%s\\n' {quoted_values};;")
    lines += ["*) echo 'Field is not a valid field to query.'; exit 2;;", "esac"]
    directory.mkdir(exist_ok=True)
    (directory / "nvidia-smi").write_text("\n".join(lines))
    (directory / "nvidia-smi").chmod(0o755)
