"""Theano's module paths, from 0.8 to 1.0, and what each holds."""

from __future__ import annotations

from collections import OrderedDict
from importlib import import_module
from types import ModuleType
from typing import Any

import graphc
from graphc.compat import cloning, compiling, gpu, graphs, helpers, pickles, scalars, sparse, variables
from graphc.compat.config import change_flags, config
from graphc.compat.importer import THEANO_VERSION
from graphc.graph.variable import Constant
from graphc.ops.elemwise import SCALAR_OPS, Identity
from graphc.ops.scan import Scan
from graphc.reports.profile import Profile
from graphc.tensor.scan import Updates

Names = dict[str, Any]
Modules = dict[str, Names]  # by their paths under `theano`

_SAME_PATH = (
    ".gradient",
    ".ifelse",
    ".printing",
    ".tensor",
    ".tensor.extra_ops",
    ".tensor.nlinalg",
    ".tensor.nnet",
    ".tensor.nnet.abstract_conv",
    ".tensor.nnet.bn",
    ".tensor.nnet.conv",
    ".tensor.nnet.conv3d2d",
    ".tensor.nnet.ctc",
    ".tensor.nnet.neighbours",
    ".tensor.signal",
    ".tensor.signal.conv",
    ".tensor.signal.pool",
    ".tensor.slinalg",
    ".tensor.xlogx",
)
_NODES = {"Apply": variables.Apply, "Constant": Constant, "Variable": graphc.Variable}
_CONSIDER_CONSTANT = {"consider_constant": graphc.gradient.zero_grad}


def contents() -> dict[str, Names]:
    """What each module holds, by its full name. `__computed__` holds names that are worked out when read."""
    modules = {path: _public(path) for path in ("", *_SAME_PATH)}
    for part in (_core(), _compile(), _tensor(), _scalar(), _gpu(), _pickled()):
        for path, names in part.items():
            modules.setdefault(path, {}).update(names)
    for path in list(modules):
        while path := path.rpartition(".")[0]:
            modules.setdefault(path, {})
    return {f"theano{path}": names for path, names in modules.items()}


def _public(path: str, only: str = "") -> Names:
    """The public names of `graphc` + `path`, or some of them. Submodules have entries of their own."""
    module = import_module(f"graphc{path}")
    names = only.split() or module.__all__
    return {name: value for name in names if not isinstance(value := getattr(module, name), ModuleType)}


def _from(module: ModuleType, names: str) -> Names:
    return {name: getattr(module, name) for name in names.split()}


def _core() -> Modules:
    flags = {"config": config, "change_flags": change_flags}
    printing = {"pp": graphs.pp, "pprint": graphs.pp}
    comparing = _from(graphs, "equal_computations is_same_graph")
    return {
        "": {
            **_NODES,
            **flags,
            **printing,
            **_from(compiling, "function Mode Param"),
            **_public(".tensor", "dot get_scalar_constant_value"),
            "OrderedUpdates": Updates,
            "clone": cloning.clone,
            "_asarray": helpers.asarray,
            "__version__": THEANO_VERSION,
        },
        ".compat": {"OrderedDict": OrderedDict, "izip": zip, "imap": map, "PY3": True},
        ".compat.python2x": {"OrderedDict": OrderedDict},
        ".configdefaults": flags,
        ".configparser": flags,
        ".gof": {**_NODES, **_public("", "Op MissingInputError")},
        ".gof.fg": _public("", "MissingInputError"),
        ".gof.graph": {
            **_NODES,
            **comparing,
            **_from(graphs, "ancestors inputs io_toposort"),
        },
        ".gof.op": _public("", "Op"),
        ".gradient": {
            **_public("", "DisconnectedInputError"),
            **_CONSIDER_CONSTANT,
            "NullTypeGradError": graphc.UndefinedGradientError,
            **_from(helpers, "format_as undefined_grad"),
        },
        ".misc.safe_asarray": {"_asarray": helpers.asarray},
        ".printing": {**printing, **_public("", "debugprint")},
        ".scan_module.scan_op": {"Scan": Scan},
        ".sparse": _from(sparse, "SparseConstant SparseType SparseVariable"),
        ".scan_module": {**_public("", "scan map reduce foldl foldr until"), "clone": cloning.clone},
        ".scan_module.scan_utils": {**comparing, **_public("", "until"), "clone": cloning.clone},
        ".tests.unittest_tools": _public(".gradient", "verify_grad"),
        ".updates": {"OrderedUpdates": Updates},
        ".version": dict.fromkeys(("version", "short_version", "full_version"), THEANO_VERSION),
    }


def _compile() -> Modules:
    modules = {
        ".compile.builders": _public("", "OpFromGraph"),
        ".compile.debugmode": _from(compiling, "DebugMode"),
        ".compile.function": _from(compiling, "function"),
        ".compile.function_module": _public("", "Function UnusedInputError"),
        ".compile.io": {**_public("", "In Out"), **_from(compiling, "Param")},
        ".compile.mode": _from(compiling, "FAST_COMPILE FAST_RUN Mode get_default_mode get_mode"),
        ".compile.monitormode": _from(compiling, "MonitorMode"),
        ".compile.nanguardmode": _from(compiling, "NanGuardMode"),
        ".compile.ops": {**_public("", "as_op"), **_public(".tensor", "shape specify_shape")},
        ".compile.profiling": {"ProfileStats": Profile},
        ".compile.sharedvalue": _public("", "shared SharedVariable"),
    }
    return {**modules, ".compile": {name: v for names in modules.values() for name, v in names.items()}}


def _tensor() -> Modules:
    nnet, pool = {**_public(".tensor.nnet"), "relu": helpers.relu}, _public(".tensor.signal.pool")
    nnet |= {"softmax_op": nnet["softmax"], "logsoftmax_op": nnet["logsoftmax"]}
    tensor = {
        **_NODES,
        **_public("", "Op"),
        **_public(".gradient", "hessian jacobian verify_grad"),
        **_CONSIDER_CONSTANT,
        **_public(".tensor"),
        "TensorVariable": variables.TensorVariable,
        **dict.fromkeys(("conj", "real"), graphc.tensor.as_tensor_variable),
        "imag": graphc.tensor.zeros_like,
        "Elemwise": scalars.Elemwise,
        "Subtensor": variables.Subtensor,
        "config": config,
        "_shared": graphc.shared,
    }
    return {
        ".sandbox.linalg": {**_public(".tensor.nlinalg"), **_public(".tensor.slinalg")},
        ".sandbox.neighbours": _public(".tensor.nnet.neighbours"),
        ".sandbox.rng_mrg": _public(".tensor.random", "MRG_RandomStreams"),
        ".sandbox.softsign": _public(".tensor.nnet", "softsign"),
        ".tensor": tensor,
        ".tensor.basic": tensor,
        ".tensor.nnet": nnet,
        ".tensor.nnet.nnet": nnet,
        ".tensor.nnet.sigm": _public(".tensor.nnet", "hard_sigmoid sigmoid softplus ultra_fast_sigmoid"),
        ".tensor.opt": {**_public(".tensor", "Assert"), "assert_op": graphc.tensor.Assert()},
        ".tensor.elemwise": {"Elemwise": scalars.Elemwise},
        ".tensor.shared_randomstreams": {
            **_public(".tensor.random", "RandomStreams"),
            **_from(variables, "RandomStateSharedVariable"),
        },
        ".tensor.signal.downsample": {**pool, "max_pool_2d": pool["pool_2d"]},
        ".tensor.sort": _public(".tensor", "argsort argtopk sort topk topk_and_argtopk"),
        ".tensor.subtensor": {
            **_public(".tensor", "inc_subtensor set_subtensor take"),
            "Subtensor": variables.Subtensor,
        },
        ".tensor.type": _public(".tensor", "TensorType"),
        ".tensor.var": {"TensorConstant": Constant, "TensorVariable": variables.TensorVariable},
    }


def _scalar() -> Modules:
    tensor = _public(".tensor")
    names = {
        **{name: tensor[name] for name in (*SCALAR_OPS, "abs_", "and_", "or_", "constant") if name in tensor},
        **scalars.TYPES,
        **scalars.KINDS,
        **_from(scalars, "BinaryScalarOp Scalar ScalarOp UnaryScalarOp float_out int_out"),
        **dict.fromkeys(("same_out", "same_out_nocomplex", "same_out_float_only"), scalars.same_out),
        **dict.fromkeys(("upcast_out", "upcast_out_no_complex", "upcast_out_nobool"), scalars.upcast_out),
        **dict.fromkeys(("upgrade_to_float", "upgrade_to_float_no_complex"), scalars.upgrade_to_float),
        "as_scalar": graphc.tensor.as_tensor_variable,
        "get_scalar_type": scalars.Scalar,
        "Identity": Identity,
        "upcast": helpers.upcast,
    }
    return {".scalar": names, ".scalar.basic": names}


def _gpu() -> Modules:
    dnn = {name: value for name, value in vars(gpu).items() if name.startswith(("dnn_", "GpuDnn"))}
    transfers = "as_cuda_ndarray_variable as_gpuarray_variable gpu_contiguous gpu_from_host host_from_gpu"
    moves = dict.fromkeys(transfers.split(), gpu.unmoved) | _from(gpu, "GpuAllocEmpty gpu_alloc_empty")
    moves |= dict.fromkeys(("GpuContiguous", "GpuFromHost", "HostFromGpu"), gpu.Transfer)
    state = dict.fromkeys(("cuda_available", "cuda_enabled", "pygpu_activated"), gpu.is_wanted)
    back_end = {
        "": {**moves, **_from(gpu, "synchronize use"), "__computed__": state},
        ".basic_ops": moves,
        ".blas": _from(gpu, "GpuCorrMM"),
        ".dnn": {**dnn, "dnn_available": gpu.dnn_present},
    }
    roots = (".gpuarray", ".sandbox.cuda", ".sandbox.gpuarray")
    return {root + path: names for root in roots for path, names in back_end.items()}


def _pickled() -> Modules:
    variable, record, array = variables.TensorSharedVariable, pickles.Record, pickles.gpu_array
    new_gpu = {"GpuArraySharedVariable": variable, "GpuArrayType": record, "GpuArray_unpickler": array}
    return {
        ".gof.link": {"Container": record},
        ".gof.utils": {"scratchpad": record},
        ".gpuarray.type": new_gpu,
        ".misc.pkl_utils": _from(pickles, "dump load"),
        ".sandbox.cuda.type": {"CudaNdarrayType": record, "CudaNdarray_unpickler": array},
        ".sandbox.cuda.var": {"CudaNdarraySharedVariable": variable},
        ".sandbox.gpuarray.type": new_gpu,
        ".tensor.sharedvar": {
            **_public("", "SharedVariable"),
            "ScalarSharedVariable": variable,
            "TensorSharedVariable": variable,
        },
    }
