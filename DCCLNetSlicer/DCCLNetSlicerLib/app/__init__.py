"""The Slicer application adapter, the workspace, cooperative tasks and UI strings."""
