"""Networks for the Darknet tests."""

from graphc import darknet
from tests.support import ROOT

REFERENCE = ROOT / "tests" / "reference" / "darknet"


def reference(case):
    return darknet.load(REFERENCE / case / "net.cfg", REFERENCE / case / "net.weights")


def written(folder, layers, shape=(4, 6, 6)):
    """A cfg with a line for each word of `layers`, from line 5. A number for `shape` makes the input flat."""
    net = f"inputs={shape} # #" if isinstance(shape, int) else "channels={} height={} width={}".format(*shape)
    (folder / "net.cfg").write_text("\n".join(f"[net] {net} {layers}".split()))
    return folder / "net.cfg"


def randomised(net, rng):
    """Give every parameter and statistic a value that matters."""
    values = {
        name: rng.uniform(0.5, 1.5, x.shape) if name.endswith("var") else rng.normal(0, 0.5, x.shape)
        for name, x in net.state_dict().items()
    }
    net.load_state_dict(values)
    return net
