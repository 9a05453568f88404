"""What is done with each pickle once it is loaded: by 47e2257 for the record, and by the test for comparison.

Each use takes the loaded object and the stored inputs, and gives arrays by name. It keeps to public names.
"""

import gzip
import json
import pickle
from pathlib import Path

import numpy as np

import graphc
import graphc.tensor as T

FOLDER = Path(__file__).with_name("pickles-0.1.0")
RECORD = FOLDER / "record.json.gz"


def recorded(name):
    """The "inputs", or a pickle's results."""
    arrays = json.loads(gzip.decompress(RECORD.read_bytes()))[name]
    return {key: np.array(items, dtype).reshape(shape) for key, (dtype, shape, items) in arrays.items()}


def load(name):
    return pickle.loads(gzip.decompress((FOLDER / f"{name}.pkl.gz").read_bytes()))


def flattened(item, name=""):
    """Nested lists and dicts as one dict, with dots in its names."""
    if not isinstance(item, dict | list | tuple):
        return {name: item}
    parts = item.items() if isinstance(item, dict) else enumerate(item)
    return {k: v for key, part in parts for k, v in flattened(part, f"{name}.{key}".lstrip(".")).items()}


def results(name, values):
    found = USES[name](load(name), values)
    return {key: np.asarray(value) for key, value in flattened(found).items()}


def symbols(values):
    return {name: T.TensorType(x.dtype, (False,) * x.ndim)(name) for name, x in values.items()}


def computed(inputs, outputs, values):
    f = graphc.function(inputs, flattened(outputs), on_unused_input="ignore")
    return f(*(values[x.name] for x in inputs))


def function(loaded, values):
    arguments = [values[x.name] for x in loaded["inputs"]]
    return {"first": loaded["function"](*arguments), "second": loaded["function"](*arguments)}


def graph(loaded, values):
    """Compiling drops notes, so the variables are used too. A gradient asks more of an old op than a call."""
    inputs, outputs = loaded["inputs"], loaded["outputs"]
    slopes = T.grad(loaded["cost"], loaded["wrt"]) if loaded["wrt"] else []
    return {
        "function": loaded["function"](*(values[x.name] for x in inputs)),
        "variables": computed(inputs, outputs, values),
        "gradient": computed(inputs, slopes, values),
    }


def variables(loaded, values):
    v, w, count, total = (loaded[name] for name in ("v", "w", "count", "total"))
    found = {"types": [[x.name, x.dtype, str(x.broadcastable)] for x in (v, w, count, loaded["row"])]}
    found["attributes"] = [v.tag.test_value, v.remark, loaded["constant"].value]
    found["eval"] = loaded["evaluated"].eval({v: values["v"]})
    found["calls"] = [total(values["v"]), total(values["v"], scale=5), total(values["v"]), total["sum"]]
    w.set_value(values["v"])
    found["after set_value"] = [total(values["v"]), w.get_value(), count.get_value()]
    found["other forms"] = [loaded["single"](values["v"]), loaded["nothing"](), count.get_value()]
    found["built again"] = graphc.function([loaded["in"]], loaded["out"])()
    found["with an alias"] = [loaded["aliased"].eval()]
    found["noted updates"] = [loaded["noted"].eval({v: values["v"]}), loaded["running mean"].get_value()]
    found["draws"] = [loaded["streams"].uniform((3,)).eval(), loaded["mrg"].normal((3,)).eval()]
    mode = loaded["mode"]
    found["mode"] = [sorted(mode.nan_guard), mode.debug, sorted(mode.without)]
    found["in that mode"] = graphc.function([v], T.exp(v), mode=mode)(values["v"])
    found["error"] = [isinstance(loaded["error"], graphc.ShapeError), str(loaded["error"])]
    return found


def training(loaded, values):
    step, model, optimiser = (loaded[name] for name in ("step", "model", "optimiser"))
    losses = [step(values["images"], values["classes"]) for _ in range(2)]
    optimiser.lr /= 2  # the step must still share its variables with the optimiser
    losses += [step(values["images"], values["classes"]) for _ in range(2)]
    return {"losses": losses, "model": model.state_dict(), "optimiser": optimiser.state_dict()}


def optimisers(loaded, values):
    """Each builds a new step from its old state."""
    found = {}
    for name, optimiser in loaded.items():
        (w,) = optimiser.params
        step = graphc.function([], [], updates=optimiser.updates(T.sqr(w - values["v"]).sum()))
        for _ in range(3):
            step()
        found[name] = [w.get_value(), optimiser.state_dict()]
    return found


def model(loaded, values):
    images = T.ftensor4("images")
    scores = loaded(images)
    trained = computed([images], [scores, T.grad(T.sqr(scores).sum(), loaded.parameters())], values)
    return [trained, computed([images], loaded.eval()(images), values), loaded.state_dict()]


def layers(loaded, values):
    inputs, found = symbols(values), {}
    for name, (layer, arguments) in loaded.items():
        given = [[*map(inputs.get, x)] if isinstance(x, list) else inputs[x] for x in arguments]
        found[name] = [computed(list(inputs.values()), layer(*given), values), layer.state_dict()]
    return found


def classifiers(loaded, values):
    """Their weights were emptied to keep the file small, so they can only build their graphs."""
    return {
        name: [net(T.ftensor4()).ndim, np.array(net.input_shape), np.array(list(net.state()))]
        for name, net in loaded.items()
    }


def darknet(loaded, values):
    return loaded.predict(values["colours"])


GRAPHS = ["elementwise", "shapes", "reductions", "linalg", "convolution", "losses", "control", "user_ops"]
USES = dict.fromkeys(GRAPHS, graph) | {"random": function, "ranks": function}
USES |= {use.__name__: use for use in (variables, training, optimisers, model, layers, classifiers, darknet)}
