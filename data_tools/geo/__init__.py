"""Read rasters, buildings and roads. These modules load GDAL and GEOS, so commands import them late."""
