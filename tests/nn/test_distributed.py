"""Ranks under a real `mpiexec`."""

import json

import numpy as np
import pytest

from tests.support import mpiexec

TRAIN = """
import json, sys, numpy as np, graphc, graphc.tensor as T
from graphc import nn, optim
world = graphc.distributed.init()
nn.manual_seed(world.rank)  # so the ranks differ until the broadcast
model = nn.Sequential(nn.Conv2d(1, 4, 3), nn.ReLU(), nn.MaxPool2d(2), nn.Flatten(), nn.Linear(36, 3))
model.scale, model.unused = nn.Parameter(1.0), nn.Parameter(np.ones(2))
world.broadcast(model)
x, y = T.ftensor4(), T.lvector()
loss, optimiser = nn.CrossEntropyLoss()(model(x) * model.scale, y), optim.SGD(model.parameters(), 0.1, 0.9)
gradients = T.grad(loss, model.parameters(), disconnected_inputs="ignore", return_disconnected="None")
loss, *gradients = world.average([loss, *gradients])
step = graphc.function([x, y], loss, updates=optimiser.updates(gradients), device=sys.argv[1])
rng, losses = np.random.default_rng(0), []
for _ in range(5):
    batch = rng.normal(size=(8, 1, 8, 8)).astype("float32"), rng.integers(0, 3, 8)
    losses.append(float(step(*map(world.share, batch))))
numbers = np.concatenate([losses, *(value.ravel() for value in model.state_dict().values())]).tolist()
exchanges = [len(s.reads) for s in step.latest_plan().steps if "AllReduce" in s.ops]
with open(f"{sys.argv[2]}/{world.size}.{world.rank}", "w") as file:
    json.dump([numbers, step.device, exchanges], file)
"""


@pytest.mark.parametrize("native", ["cpu", pytest.param("cuda", marks=pytest.mark.simulated)])  # two GPUs
def test_two_ranks_match_one_with_twice_the_batch(native, tmp_path):
    for ranks in (1, 2):
        done = mpiexec(ranks, "-c", TRAIN, native, tmp_path, GPUSIM_DEVICES="2")
        assert done.returncode == 0, done.stderr
    one, first, second = (json.loads((tmp_path / name).read_text()) for name in ("1.0", "2.0", "2.1"))
    assert first[0] == second[0]
    np.testing.assert_allclose(first[0], one[0], rtol=0, atol=1e-5)
    assert (one[2], first[2]) == ([], [3])  # one exchange, of a digest and a bucket for each dtype
    if native == "cuda":
        assert (first[1], second[1]) == ("cuda:0", "cuda:1")


FAILING = """
import os, sys, time, numpy as np, graphc, graphc.tensor as T
world = graphc.distributed.init()
x, i = T.dvector(), T.lscalar()
f = graphc.function([x, i], world.average(x * x[i]), device="numpy")
assert f([1, 2], world.rank).tolist() == [1.5, 3]
if world.rank == 1:
    {}
f([1, 2], 0)
print("finished")
"""


@pytest.mark.parametrize(
    ("failure", "message"),
    [
        ("f([1, 2], 5)", "index 5 is out of range"),
        ("sys.exit(0)", "rank 1 has ended"),
        ("f([1, 2, 3], 0)", "shapes or dtypes"),
        pytest.param("world.broadcast([graphc.shared(0)])", "is in a broadcast", marks=pytest.mark.sweep),
        pytest.param("os.kill(os.getpid(), 9)", "", marks=pytest.mark.sweep),
    ],
)
def test_an_error_on_one_rank_ends_the_job(failure, message):
    done = mpiexec(2, "-c", FAILING.format(failure))
    assert done.returncode and message in done.stderr and "finished" not in done.stdout


@pytest.mark.sweep
def test_an_exit_with_an_error_ends_a_job_that_waits_in_the_users_own_barrier():
    script = FAILING.format("sys.exit('no data')").replace(
        "f([1, 2], 0)", "__import__('mpi4py').MPI.COMM_WORLD.Barrier()"
    )
    done = mpiexec(2, "-c", script)
    assert done.returncode and "no data" in done.stderr and "finished" not in done.stdout


def test_the_gradient_of_an_average_names_shapes_and_the_share_of_the_cores():
    script = """
import os, graphc, graphc.tensor as T
os.environ.pop("OMP_NUM_THREADS", None)
world, x = graphc.distributed.init(), T.dscalar()
slope = T.grad(world.average(x**2) * (1 + world.rank), x)
assert graphc.function([x], slope, device="numpy")(3 + world.rank) == 3 * (3 + world.rank)
state = {name: graphc.shared(ord(name) + 9 * world.rank) for name in ("ab", "ba")[world.rank]}
world.broadcast(state)
assert all(x.get_value() == ord(name) for name, x in state.items())
try:
    __import__('sys').exit(2)
except SystemExit as caught:
    assert caught.code == 2
m = T.dmatrix()
try:
    graphc.function([m], world.average(m), device="numpy")([[[1, 2]], [[1], [2]]][world.rank])
    raise SystemExit("two shapes of one size were averaged")
except graphc.ShapeError:
    pass
assert int(os.environ["OMP_NUM_THREADS"]) == max(1, len(os.sched_getaffinity(0)) // 2)
"""
    done = mpiexec(2, "-c", script)
    assert done.returncode == 0, done.stderr
