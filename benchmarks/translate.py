"""A graphc model in another library, so that each network is defined once."""

from graphc import nn
from graphc.nn.models import _Residual


def translate(module, peer):
    """`peer` makes single layers, and puts them in a chain or side by side."""

    def each(*modules):
        return [translate(inner, peer) for inner in modules]

    match module:
        case nn.Sequential():
            return peer.chain(each(*module))
        case nn.Identity():
            return peer.chain([])
        case nn.Concat(dim=1):
            return peer.concatenated(each(*module))
        case nn.Add():
            return peer.added(*each(*module))
        case _Residual():
            branch = peer.chain(each(module.conv1, module.bn1, module.act1, module.conv2, module.bn2))
            return peer.chain([peer.added(branch, *each(module.downsample)), *each(module.act2)])
    return peer.layer(module)


def taken(variable):
    """A shared variable's value. The variable lets go of it, so that a peer is not charged for two copies."""
    value = variable.get_value(borrow=True)
    variable.set_value(value[:0].copy())
    return value
