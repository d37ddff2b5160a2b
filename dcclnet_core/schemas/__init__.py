"""Value types that the engine and the Slicer module share."""
