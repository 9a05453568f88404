"""Whether two processes computed the same step, without passing whole networks between them."""

import numpy as np

# For the output and for gradients: relative, in the Euclidean norm. Gradients get more room, because
# rounding tips a few rectifiers and maxima the other way, and each of those changes a whole term.
# Two ways of rounding moved ResNet-18's early gradients by up to 0.19 in TF32, and 0.46 in bfloat16.
TOLERANCES = {"float32": (1e-4, 2e-2), "tf32": (1e-2, 0.3), "bfloat16": (2e-2, 0.7)}
TOLERANCES |= {"mixed_bfloat16": TOLERANCES["bfloat16"], "mixed_float16": TOLERANCES["tf32"]}  # as many bits
_LENGTH = 127  # a prime, so that it falls in step with no axis


def sketch(array):
    """A short linear image of the array, to which every element adds. It roughly keeps distances."""
    flat = np.asarray(array).reshape(-1)
    rows, rest = divmod(flat.size, _LENGTH)
    signs = np.random.default_rng(0).choice([-1.0, 1.0], rows)
    folded = np.einsum("i,ij->j", signs, flat[: flat.size - rest].reshape(rows, _LENGTH))
    folded[:rest] += flat[flat.size - rest :]
    return folded[: flat.size]


def evidence(outputs, before, after, precision="float32"):
    """By name: a sketch, its tolerance, and the distance that rounding alone explains.

    `before` and `after` are sketches of the state. Its change is what counts: that shows the gradient,
    which the new value would hide.
    """
    for_output, for_gradient = TOLERANCES[precision]
    result, *gradients = map(sketch, outputs)
    found = {"output": (result.tolist(), for_output, 0.0)}
    found |= {f"gradient {i}": (g.tolist(), for_gradient, 0.0) for i, g in enumerate(gradients)}
    # Some changes are zero but for the rounding of their terms, such as that of a bias before a batch norm.
    largest = max((np.linalg.norm(after[name] - old) for name, old in before.items()), default=0)
    for name, old in before.items():
        rounding = float(np.finfo("float32").eps * (np.linalg.norm(old) + 10 * largest))
        found[f"change of {name}"] = (after[name] - old).tolist(), for_gradient, rounding
    return found


def disagreements(ours, theirs):
    """A phrase for each thing that differs by more than its tolerance. A NaN agrees with nothing."""
    found = [f"{name} is missing" for name in sorted(ours.keys() ^ theirs.keys())]
    for name, (expected, tolerance, rounding) in theirs.items():
        if name in ours:
            distance, size = np.linalg.norm(np.subtract(ours[name][0], expected)), np.linalg.norm(expected)
            if not distance <= tolerance * size + rounding < np.inf:
                found.append(f"{name} is off by {distance:.1e} in {size:.1e}")
    return found
