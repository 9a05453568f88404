"""A convolution and both its gradients on your own OpenCL buffers and queue. It needs `graphc[opencl]`."""

import numpy as np
import pyopencl as cl
import pyopencl.array

import graphc

queue = cl.CommandQueue(cl.create_some_context(interactive=False))
rng = np.random.default_rng(0)
x, w, dy = (
    cl.array.to_device(queue, rng.standard_normal(shape, "float32"))
    for shape in [(8, 3, 32, 32), (16, 3, 3, 3), (8, 16, 32, 32)]
)
# A bare cl_mem becomes an array with no copy. One from C is `cl.Buffer.from_int_ptr(handle)`.
buffer = cl.Buffer(queue.context, cl.mem_flags.READ_WRITE, w.nbytes)
dw = cl.array.Array(queue, w.shape, "float32", data=buffer)

conv = graphc.Convolution(padding=1)
y = conv.forward(x, w)
dx = conv.input_gradient(dy, w, x.shape)
conv.weight_gradient(dy, x, out=dw)

# A convolution is linear in each operand, so these three are the same number.
print(*(f"{np.vdot(a.get().astype(float), b.get()):.1f}" for a, b in [(y, dy), (x, dx), (w, dw)]))
