"""The DICOM reader, which groups files into series, stacks and frames. `reader` is its entry point."""
