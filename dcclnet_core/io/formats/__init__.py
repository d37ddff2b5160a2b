"""Header and geometry handling for NIfTI, NRRD, MetaImage and HDF5."""
