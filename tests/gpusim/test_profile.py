"""The profile's counts, on kernels whose answers can be worked out on paper."""

import dataclasses

import numpy as np
import pytest

from . import Activity, profile
from .harness import driver, kernel, launch, simulated
from .test_driver import BLOCK, zeros_on_device
from .test_graphs import capturing, cuda, instantiated

LANE = np.arange(32)


def request(name, offsets):
    with profile() as kernels:
        launch("requests.cu", name, driver().mem_alloc(8192), np.void(offsets.astype("int32").tobytes()))
    return kernels[name]


@pytest.mark.parametrize(
    ("name", "offsets", "used", "fetched"),
    [
        ("load_4", 4 * LANE, 128, 128),
        ("load_4", 4 * (LANE * 13 % 32), 128, 128),
        ("load_4", 4 * LANE + 4, 128, 160),
        ("load_4", 8 * LANE, 128, 256),
        ("load_4", 128 * LANE, 128, 1024),
        ("load_4", 0 * LANE, 4, 32),
        ("load_4", np.where(LANE < 9, 4 * LANE, -1), 36, 64),
        ("load_1", LANE, 32, 32),
        ("load_16", 16 * LANE, 512, 512),
        ("copy_16", 32 * LANE, 512, 1024),
        ("copy_odd_lanes_4_of_16", 32 * LANE, 64, 512),
        ("store_4", 4 * LANE + 4, 128, 160),
        ("store_16", 64 * LANE, 512, 1024),
        ("atomic_4", LANE % 2 * 4, 8, 32),
        ("shared_generic_4", 4 * LANE, 0, 0),
    ],
)
@simulated
def test_global_bytes_used_and_fetched(name, offsets, used, fetched):
    counts = request(name, offsets)
    loads = counts.load_bytes_used, counts.load_bytes_fetched
    stores = counts.store_bytes_used, counts.store_bytes_fetched
    expected, idle = (stores, loads) if name.startswith(("store", "atomic")) else (loads, stores)
    assert (expected, idle) == ((used, fetched), (0, 0))
    assert counts.shared_requests == name.startswith(("copy", "shared"))


@pytest.mark.parametrize(
    ("name", "offsets", "conflicts"),
    [
        ("shared_4", 4 * LANE, 0),
        ("shared_4", 8 * LANE, 1),
        ("shared_4", 128 * LANE, 31),
        ("shared_4", 132 * LANE, 0),  # a padded column
        ("shared_4", 0 * LANE, 0),  # a broadcast
        ("shared_4", LANE % 3 * 128, 2),  # three broadcasts from one bank
        ("shared_4", np.where(LANE < 5, 128 * LANE, -1), 4),
        ("shared_1", LANE, 0),  # bytes of one word
        ("shared_store_4", 16 * LANE, 3),
        ("shared_generic_4", 16 * LANE, 3),
        ("shared_8", 8 * LANE, 0),
        ("shared_8", 16 * LANE, 2),  # one in each half
        ("shared_8", LANE // 16 * 8 + LANE % 16 * 16, 2),  # which the other half's idle banks do not mend
        ("shared_16", 16 * LANE, 0),
        ("shared_16", 32 * LANE, 4),  # one in each quarter
        ("shared_16", 128 * LANE, 28),
        ("shared_16", LANE // 8 * 128, 0),
        ("copy_4", 128 * LANE, 31),
        ("copy_16", 16 * LANE, 0),
        ("copy_16", 64 * LANE, 12),
        ("ldmatrix_1", 128 * LANE, 7),
        ("ldmatrix_4", 128 * LANE, 28),
        ("ldmatrix_4", 144 * LANE, 0),  # padded rows
        ("ldmatrix_4", 128 * LANE + LANE % 8 * 16, 0),  # swizzled rows
    ],
)
@simulated
def test_bank_conflicts(name, offsets, conflicts):
    counts = request(name, offsets)
    assert (counts.shared_requests, counts.bank_conflicts) == (1, conflicts)


@pytest.mark.parametrize(
    ("name", "offsets", "read", "written"),
    [
        ("load_1", 3 * LANE, 32, 0),
        ("load_4", LANE // 2 * 4, 64, 0),
        ("load_4", np.where(LANE < 9, 4 * LANE, -1), 36, 0),
        ("load_16", 256 * LANE, 512, 0),
        ("copy_16", LANE % 4 * 16, 64, 0),
        ("copy_odd_lanes_4_of_16", 32 * LANE, 64, 0),
        ("store_16", LANE // 4 * 64, 0, 128),
        ("atomic_4", LANE % 2 * 4, 8, 8),
        ("shared_generic_4", 4 * LANE, 0, 0),
        ("bytes_and_words", 8 * LANE, 128, 32),
    ],
)
@simulated
def test_traffic_counts_each_byte_once_a_launch(name, offsets, read, written):
    arguments = driver().mem_alloc(8192), np.void(offsets.astype("int32").tobytes())
    with profile() as kernels:
        launch("requests.cu", name, *arguments, grid=3)  # every block does the same
        launch("requests.cu", name, *arguments)
    assert (kernels[name].bytes_read, kernels[name].bytes_written) == (2 * read, 2 * written)


def activity(warps, **counts):
    return {field.name: warps * counts.get(field.name, 0) for field in dataclasses.fields(Activity)}


@simulated
def test_instructions_count_once_a_warp_and_the_main_loops_apart():
    with profile() as kernels:
        launch("loops.ptx", "three_loops", block=64, grid=3)
        launch("loops.ptx", "three_loops")
    whole = activity(7, instructions=58, arithmetic=27, fma=3, mma=5, shared_requests=10, bank_conflicts=10)
    main = activity(7, instructions=40, arithmetic=19, fma=3, mma=5, shared_requests=8, bank_conflicts=8)
    rest = {"runs": 2, "main_loop": main, "bytes_read": 0, "bytes_written": 0}
    assert dataclasses.asdict(kernels["three_loops"]) == whole | rest


@simulated
def test_a_backward_branch_that_closes_no_loop_makes_no_main_loop():
    with profile() as kernels:
        launch("loops.ptx", "backward_without_a_loop")
    (counts,) = kernels.values()
    assert (counts.instructions, counts.fma, counts.main_loop.instructions) == (4, 1, 0)


@simulated
def test_a_profile_holds_just_what_was_launched_within_it_graphs_included():
    memory, add_one, stream = zeros_on_device(), kernel("programs.cu", "add_one"), capturing()
    add_one(memory, block=BLOCK, stream=stream)
    add_one(memory, block=BLOCK, stream=stream)
    executable = instantiated(stream)
    add_one(memory, block=BLOCK)
    with profile() as kernels:
        add_one(memory, block=BLOCK)
        assert cuda().cuGraphLaunch(executable, None) == 0
    add_one(memory, block=BLOCK)
    with profile() as later:
        pass
    assert (kernels["add_one"].runs, kernels["add_one"].store_bytes_used, later) == (3, 384, {})


@simulated
def test_a_nested_profile_and_a_fault_within_one_are_errors():
    with profile(), pytest.raises(RuntimeError, match="already"), profile():
        pass
    memory, faulty = driver().mem_alloc(4), kernel("faults.cu", "read_past_end")
    with pytest.raises(RuntimeError, match="out of bounds"), profile():
        faulty(memory, np.int32(1), block=(1, 1, 1))
