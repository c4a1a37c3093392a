from types import SimpleNamespace

import pytest
from truestep.execution import sizing

from truestep import ConfigError, Engine, hardware
from truestep.config import EngineConfig, parse_size


def config(**settings):
    return EngineConfig(model="any", **settings)


def test_updates_leave_room_for_a_second_copy_of_the_weights():
    assert sizing.room_after_weights(config(), 1000, 300) == 500
    assert sizing.room_after_weights(config(enable_updates=True), 1000, 300) == 200
    with pytest.raises(ConfigError, match="twice"):
        sizing.room_after_weights(config(enable_updates=True), 1000, 400)


@pytest.mark.parametrize(
    ("settings", "blocks"),
    [({}, 10), ({"max_cache_size": 350}, 3), ({"max_cache_size": "1GB"}, 10), ({"kv_cache_tokens": 17}, 2)],
)
def test_the_tightest_bound_sizes_the_cache(settings, blocks):
    assert sizing.cache_blocks(config(**settings), 1050, 100) == blocks


@pytest.mark.parametrize(
    ("settings", "named"),
    [({"max_cache_size": 99}, "--max-cache-size"), ({"kv_cache_tokens": 999}, "--max-memory-utilization")],
)
def test_a_cache_that_cannot_fit_names_the_bound(settings, named):
    with pytest.raises(ConfigError, match=named):
        sizing.cache_blocks(config(**settings), 1050, 100)


def test_whole_images_get_room_for_the_most_patches_allowed():
    def room(width, tile=None):
        tower = SimpleNamespace(patch_width=width, tile_patches=tile)
        return sizing.image_bytes(config(encoder_cache_size=0), tower) >> 20

    assert [room(1280), room(32), room(768, tile=1024)] == [800, 256, 256]


def test_sizes():
    assert [parse_size(size) for size in (7, "1.5GB", "512 MiB", "2k")] == [7, 1.5e9, 2**29, 2000]
    with pytest.raises(ConfigError):
        parse_size("-1GB")


def test_an_engine_fits_a_small_container(tiny_model, monkeypatch):
    monkeypatch.setattr(hardware, "available_memory", lambda: 2**29)
    monkeypatch.setattr(hardware, "usable_cpus", lambda: 1)
    with Engine(tiny_model) as engine:
        assert "1 thread)" in engine._served.description
        assert 2**27 < engine._served.loader.cache_bytes < 0.8 * 2**29 - 2**27


def test_engines_in_one_process_share_the_memory(tiny_model, monkeypatch):
    monkeypatch.setattr(hardware, "available_memory", lambda: 2**29)
    with Engine(tiny_model, threads=1) as first, Engine(tiny_model, threads=1) as second:
        assert (
            second._served.loader.capacities[0] * 16
            == second._served.max_model_len
            == first._served.max_model_len
        )
        assert first._served.loader.capacities[0] > second._served.loader.capacities[0]
    for explicit in ({"kv_cache_tokens": 16}, {"max_cache_size": 900}):
        assert sizing.room_beside_others(config(**explicit), 1000, 950, 100) == 1000
    assert [sizing.room_beside_others(config(), room, 950, 100) for room in (2000, 70)] == [1050, 70]
