"""A test harness for 3D Slicer: the real MRML libraries, with fakes for the parts that require the application."""
