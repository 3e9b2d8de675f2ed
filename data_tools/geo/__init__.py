"""Rasters and outlines on a map. Importing these loads GDAL and GEOS, so commands do it late."""
