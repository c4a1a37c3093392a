from types import SimpleNamespace

import pytest

from tests.core.simulation import LAYERS
from truestep import ConfigError, Engine, hardware
from truestep.backends.cache import Full, State, Window
from truestep.config import EngineConfig
from truestep.declarations import parse_size
from truestep.engine import memory


def config(**settings):
    return EngineConfig(model="any", **settings)


def test_updates_leave_room_for_a_second_copy_of_the_weights():
    assert hardware.room_after_weights(config(), 1000, 300) == 500
    assert hardware.room_after_weights(config(enable_updates=True), 1000, 300) == 200
    with pytest.raises(ConfigError, match="twice"):
        hardware.room_after_weights(config(enable_updates=True), 1000, 400)


@pytest.mark.parametrize(
    ("settings", "blocks"),
    [({}, 10), ({"max_cache_size": 350}, 3), ({"max_cache_size": "1GB"}, 10), ({"kv_cache_tokens": 17}, 2)],
)
def test_the_tightest_bound_sizes_the_cache(settings, blocks):
    assert memory.divide(config(**settings), 1050, [Full(LAYERS)], [100], 4) == [blocks]


@pytest.mark.parametrize(
    ("settings", "named"),
    [({"max_cache_size": 99}, "--max-cache-size"), ({"kv_cache_tokens": 999}, "--max-memory-utilization")],
)
def test_a_cache_that_cannot_fit_names_the_bound(settings, named):
    with pytest.raises(ConfigError, match=named):
        memory.divide(config(**settings), 1050, [Full(LAYERS)], [100], 4)


@pytest.mark.parametrize(
    ("settings", "room", "expected"),
    [
        ({}, 10**6, [976_260, 4748]),  # windows take only what is of use
        ({}, 18_000, [3000, 3000]),  # as many short sequences as without windows
        ({}, 3000, [2000, 200]),  # a whole context
        ({}, 2000, [1500, 100]),  # windows keep a quarter...
        ({"max_model_len": 32_000}, 2400, [2000, 80]),  # ...unless the context was asked for
        ({}, 300, [50, 50]),  # too few for a window to slide
    ],
)
def test_windows_share_the_memory_with_full_layers(settings, room, expected):
    assert (
        memory.divide(config(**settings), room, [Full(LAYERS), Window(LAYERS, 512)], [1, 5], 2000) == expected
    )


@pytest.mark.parametrize("room", [8 * 4096, 100 * 4096, 100 * 4096 + 5])
def test_blocks_that_take_no_memory_do_not_limit_a_model_with_only_windows(room):
    blocks, windows = memory.divide(config(), room, [Full(()), Window(LAYERS, 512)], [0, 4096], 2000)
    assert windows == room // 4096
    assert blocks == windows if windows == 8 else blocks >= 2000


def test_states_take_at_most_half():
    groups = [Full(LAYERS), State(LAYERS)]
    assert [memory.divide(config(), room, groups, [1, 10], 4) for room in (10_000, 1000)] == [
        [7440, 256],
        [500, 50],
    ]


def test_a_gpu_is_not_charged_for_what_the_host_holds(monkeypatch):
    backend = SimpleNamespace(free_device_memory=lambda: 2**40, slot_bytes=lambda spec: [2**20])
    model, spec = (
        SimpleNamespace(max_positions=64),
        SimpleNamespace(keeps_context=True, groups=[Full(LAYERS)]),
    )
    monkeypatch.setattr(memory, "room_on_device", lambda *_: 2**30)

    def blocks(host_bytes):
        monkeypatch.setattr(hardware, "available_memory", lambda: host_bytes)
        budget = memory.MemoryBudget(
            config(task="generate", max_memory_utilization=1), backend, 2**36, 0, memory.Allowance()
        )
        return budget.capacities([model], [spec], None, takes_images=True)[0][0]

    assert blocks(2**32) == 1024
    assert blocks((512 + 128 << 20) + 100 * 16 * 2068) == 100
    with pytest.raises(ConfigError, match="the host has"):
        blocks(2**29)


def test_whole_images_get_room_for_the_most_patches_allowed():
    def room(width, tile=None):
        tower = SimpleNamespace(patch_width=width, tile_patches=tile)
        return memory.tower_bytes(config(), tower) >> 20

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
        assert memory.room_beside_others(config(**explicit), 1000, 950, 100) == 1000
    assert [memory.room_beside_others(config(), room, 950, 100) for room in (2000, 70)] == [1050, 70]
