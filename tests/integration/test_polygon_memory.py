"""Predicting on a raster takes memory for a few windows, whatever the raster's size."""

import numpy as np
import pytest

from ds_train.engines.polygon import raster_mapper
from tests.support import maps
from tests.support.engines import engine_of, export_of
from tests.support.helpers import SMALL_POLYGON
from tests.support.memory import peak_bytes
from tests.unit.engines.polygon.test_using import TOWN, predict, trace, use_tracer


def map_town(export):
    use_tracer(pytest.MonkeyPatch(), trace)
    raster_mapper._OVERLAY_SIDE = 100
    assert predict(export, "raster=town.tif", "overwrite=true", "window=500", "batch=2")[0]["buildings"] >= 3


def test_a_larger_raster_takes_no_more_memory(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    export = export_of(engine_of("polygon/tiny", SMALL_POLYGON, None, tmp_path), tmp_path / "export")
    town, peaks = np.kron(maps.mask_of(TOWN), np.full((10, 10), 255, np.uint8)), []
    for copies in (1, 5):
        maps.raster("town.tif", np.tile(town, (copies, 1)))
        peaks.append(peak_bytes(map_town, export))
    assert peaks[1] < 1.2 * peaks[0]
