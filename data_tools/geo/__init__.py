"""Read rasters and building outlines on a map. These modules load GDAL and GEOS, so commands import them
late.
"""
