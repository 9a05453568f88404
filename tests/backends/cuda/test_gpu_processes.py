"""Threads, forks and exit, with a GPU in use."""

import re
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest

import graphc
import graphc.tensor as T
from tests.backends.cuda.driver_support import ONES, assert_quiet, counter, script


@pytest.mark.cuda
def test_many_threads_call_one_function_that_updates():
    f, total = counter()
    with ThreadPoolExecutor(8) as pool:
        list(pool.map(lambda n: f(n * ONES), range(200)))
    assert total.get_value().tolist() == [sum(range(200))] * 4


@pytest.mark.cuda
@pytest.mark.parametrize("keep", [False, True])
def test_many_threads_call_one_function_and_their_results_outlive_them(keep):
    x, y = T.fvector("x"), T.fvector("y")
    f = graphc.function([x, y], x + y, device="cuda", keep_on_device=keep)
    with ThreadPoolExecutor(8) as pool:
        results = list(pool.map(lambda n: f(n * ONES, ONES), range(200)))
    assert [np.asarray(result).tolist() for result in results] == [[n + 1] * 4 for n in range(200)]


@pytest.mark.cuda
def test_a_forked_child_is_refused_clearly_and_exits_quietly():
    done = script("""
f, total = used()
dropped = used()
if not (child := os.fork()):
    del dropped
    gc.collect()
    for action in (lambda: f(ONES), total.get_value, used):
        try:
            action()
        except graphc.DeviceError as error:
            print("'spawn'" in str(error))
    sys.exit(5)
status = os.waitstatus_to_exitcode(os.waitpid(child, 0)[1])
f(ONES)
print(status, total.get_value()[0])
""")
    assert_quiet(done, "True\nTrue\nTrue\n5 5.0\n")


@pytest.mark.sweep
@pytest.mark.cuda
def test_a_child_forked_while_a_thread_holds_the_gpu_exits():
    done = script("""
import signal
from graphc.backends.devices import choose
f, total = used()
inside, forked = threading.Event(), threading.Event()
def hold():
    with choose("cuda").device.gpu.current():
        inside.set(), forked.wait()
threading.Thread(target=hold).start()
inside.wait()
if not (child := os.fork()):
    signal.alarm(60)
    sys.exit(5)
forked.set()
print(os.waitstatus_to_exitcode(os.waitpid(child, 0)[1]))
""")
    assert_quiet(done, "5\n")


@pytest.mark.sweep
@pytest.mark.cuda
def test_a_child_of_a_process_that_only_started_the_driver_is_told_about_spawn():
    done = script("""
import pycuda.driver
pycuda.driver.init()
os.wait() if os.fork() else used()
""")
    assert re.search(r"DeviceError: CUDA is not available: .*'spawn'", done.stderr)


@pytest.mark.cuda
def test_exit_is_clean_when_a_daemon_thread_opened_the_gpu_and_is_still_calling():
    done = script("""
from graphc.backends.devices import choose
ready, made = threading.Event(), []
def train():
    made.extend(used())
    while True:
        with choose("cuda").device.gpu.current():  # so that exit is sure to meet it in there
            made[0](ONES), ready.set(), time.sleep(0.002)
threading.Thread(target=train, daemon=True).start()
ready.wait()
print("ready")
""")
    assert_quiet(done, "ready\n")


@pytest.mark.sweep
@pytest.mark.cuda
def test_exit_is_clean_when_the_thread_that_opened_the_gpu_has_ended():
    done = script("""
made = []
(thread := threading.Thread(target=lambda: made.extend(used()))).start()
thread.join()
print(made[1].get_value()[0])
""")
    assert_quiet(done, "4.0\n")


@pytest.mark.sweep
@pytest.mark.cuda
def test_an_exit_handler_can_call_a_function_from_any_thread():
    first = """
import atexit
@atexit.register
def finish():
    f(ONES)
    asked.set(), answered.wait(60)
    print(total.get_value()[0])
"""
    text = """
f, total = used()
asked, answered = threading.Event(), threading.Event()
threading.Thread(target=lambda: (asked.wait(), f(ONES), answered.set()), daemon=True).start()
"""
    assert_quiet(script(text, first), "6.0\n")


@pytest.mark.sweep
@pytest.mark.cuda
def test_an_uncaught_exception_is_all_that_is_printed():
    done = script("f, total = used()\nf(np.ones(5, 'float32'))")
    assert done.returncode == 1 and done.stderr.count("Traceback") == 1
    assert "ShapeError" in done.stderr and "PyCUDA" not in done.stderr


@pytest.mark.sweep
@pytest.mark.simulated
def test_a_kernels_fault_is_a_device_error_and_exit_stays_clean():
    done = script("""
class Stray(graphc.Op):
    itypes, otypes = [T.fvector], [T.fvector]
    c_template = cuda_template = "{{ outputs[0] }}[i] = {{ inputs[0] }}[i + (1LL << 34)];"
    def perform(self, node, inputs, outputs):
        outputs[0][0] = inputs[0]
(f, total), x = used(), T.fvector("x")
stray = graphc.function([x], Stray()(x), device="cuda")
for action in (lambda: stray(ONES), lambda: f(ONES), total.get_value):
    try:
        action()
    except graphc.DeviceError as error:
        print("illegal memory access" in str(error), "cannot use the GPU again" in str(error))
""")
    assert (done.returncode, done.stdout) == (0, "True True\nTrue True\nTrue False\n")
    assert "PyCUDA" not in done.stderr


@pytest.mark.sweep
@pytest.mark.simulated
def test_two_threads_pass_variables_between_two_gpus_in_opposite_directions():
    done = script(
        """
from graphc.runtime.cuda.array import CudaArray
(f0, a), (f1, b) = counter("cuda:0"), counter("cuda:1")
g0, g1 = counter("cuda:0", b)[0], counter("cuda:1", a)[0]
g0(ONES), g1(ONES), f0(ONES), f1(ONES)
both, to_host = threading.Barrier(2), CudaArray.to_host
CudaArray.to_host = lambda self: (both.wait(), to_host(self))[1]
threads = [threading.Thread(target=g, args=[ONES]) for g in (g0, g1)]
[thread.start() for thread in threads], [thread.join(20) for thread in threads]
if any(thread.is_alive() for thread in threads):
    os._exit(9)
CudaArray.to_host = to_host
print(list(a.storage.copies), a.get_value()[0], b.get_value()[0])
""",
        GPUSIM_DEVICES="2",
        CUDA_VISIBLE_DEVICES="0,1",
    )
    assert_quiet(done, "['cuda:1'] 3.0 3.0\n")
