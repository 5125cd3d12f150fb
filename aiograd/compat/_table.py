"""The facade: each module under `torch`, with where its names come from.

A source is a dict, or the name of one of aiograd's modules for all its public names. The first that has a name gives
it. A name that is in none does not exist, since libraries choose their code by `hasattr`.
"""

from __future__ import annotations

import enum
import functools
import importlib
import re
import typing
from collections.abc import Iterable
from typing import Any

import aiograd
from aiograd import Tensor, nn
from aiograd.compat import _composed, _ctc, _extras, _foreach, _former, _lu, _storage
from aiograd.compat._absent import absent, absent_op
from aiograd.compat._answers import GradScaler, always, autocast, check, no_device, nothing, unchanged
from aiograd.compat._dtypes import BY_NAME, dtype, giving_dtype
from aiograd.compat._methods import layout, taking_layout
from aiograd.distributions import _transform
from aiograd.nn import _basic, _extending, _loading, _normalization, _recurrent, _spatial

VERSION = "2.13.0"  # whose behaviour aiograd is tested against
F = nn.functional


def _under(package: str, names: str, *sources: Any) -> dict[str, tuple[Any, ...]]:
    """PyTorch's private paths to what a package exports."""
    return {f"{package}.{name}": sources for name in names.split()}


def _from(module: Any, names: str) -> dict[str, Any]:
    return {name: getattr(module, name) for name in names.split()}


_FACTORIES = """arange empty empty_like eye full full_like linspace ones ones_like rand rand_like randint randn
randn_like randperm zeros zeros_like"""
_TOP = {
    "__version__": _extras.Version(VERSION),
    **BY_NAME,
    "dtype": dtype,
    **{name: giving_dtype(getattr(aiograd, name)) for name in ("get_default_dtype", "promote_types", "result_type")},
    "layout": layout,
    **layout.__members__,
    **{name: taking_layout(getattr(aiograd, name)) for name in _FACTORIES.split()},
    "legacy_contiguous_format": aiograd.contiguous_format,
    **_from(_storage, "UntypedStorage asarray frombuffer"),
    **_from(_extras, "finfo get_num_threads histc load save scalar_tensor set_num_threads unique_consecutive"),
    **_composed.WINDOWS,
    **_from(_composed, "channel_shuffle heaviside msort pca_lowrank svd_lowrank unravel_index"),
    "lu_unpack": _lu.lu_unpack,
    "adjoint": lambda input: input.mT,
    "fix": aiograd.trunc,
    "ger": aiograd.outer,
    "is_nonzero": bool,
    "row_stack": aiograd.vstack,
    "trapz": aiograd.trapezoid,
    "get_device_module": lambda device=None: importlib.import_module(f"torch.{aiograd.device(device or 'cpu').type}"),
    **_from(_former, "cholesky qr svd"),
    **_foreach.FUNCTIONS,
    **_from(F, "conv1d conv2d conv3d conv_transpose1d conv_transpose2d cosine_similarity layer_norm pairwise_distance"),
    **_from(F, "pixel_shuffle pixel_unshuffle rms_norm threshold"),
    **_from(F, "adaptive_avg_pool1d avg_pool1d bilinear celu conv_transpose3d group_norm hardshrink max_pool1d"),
    **_from(F, "max_pool2d max_pool3d pdist prelu selu"),
    "dropout": lambda input, p, train: F.dropout(input, p, train),
    **{name: getattr(Tensor, name) for name in dir(Tensor) if name[-1] == "_" and name[:-1] in aiograd.__all__},
    **dict.fromkeys(["conj", "real"], lambda input: input),
    "autocast": autocast,
    **always(False, "is_autocast_enabled is_autocast_cpu_enabled are_deterministic_algorithms_enabled"),
    **always(BY_NAME["bfloat16"], "get_autocast_dtype"),
    **always("highest", "get_float32_matmul_precision"),
    **always(None, "set_float32_matmul_precision"),  # which permits less precision, and does not require it
    **unchanged("compile"),
    **dict.fromkeys(["_assert", "_assert_async", "_check"], check),
    "_check_with": lambda error, condition, message=None: check(condition, message, error),
    "_check_tensor_all_with": lambda error, condition, message=None: check(condition.all(), message, error),
    "sym_float": float,
    "sym_int": int,
    "sym_max": max,
    "sym_min": min,
    "OutOfMemoryError": MemoryError,
    **absent("BFloat16Tensor Future SymBool SymFloat SymInt"),
}

_NOT_TRACED = always(False, "is_compiling is_dynamo_compiling is_exporting is_scripting is_tracing")
_COMPILER = {
    **_NOT_TRACED,
    **unchanged("allow_in_graph assume_constant_result compile disable"),
    **always(None, "mark_static_address reset"),
}
_AMP = {
    "GradScaler": GradScaler,
    "autocast": autocast,
    **unchanged("custom_bwd custom_fwd"),
    **always(False, "is_autocast_available"),
}
_MORE_LAYERS = {
    **_from(_composed, "ChannelShuffle DataParallel LocalResponseNorm"),
    "CTCLoss": _ctc.CTCLoss,
    "RNNBase": _recurrent._Stack,
    "RNNCellBase": _recurrent._Cell,
}
_LAZY = absent("UninitializedBuffer UninitializedParameter")
_FILLERS = "constant dirac eye kaiming_normal kaiming_uniform normal orthogonal uniform xavier_normal xavier_uniform"
_LAYERS = """activation batchnorm container conv distance dropout flatten fold instancenorm linear loss module
normalization padding pixelshuffle pooling rnn sparse transformer upsampling"""
_OPTIMIZERS = "adadelta adagrad adam adamax adamw lbfgs nadam radam rmsprop sgd sparse_adam"
_DISTRIBUTIONS = """bernoulli beta categorical dirichlet distribution exponential gamma independent laplace log_normal
mixture_same_family multivariate_normal normal one_hot_categorical poisson studentT transformed_distribution uniform"""
_ALIKE = """autograd autograd.forward_ad autograd.function autograd.functional autograd.grad_mode autograd.graph
distributions.constraint_registry distributions.constraints distributions.kl func
nn.utils.parametrizations nn.utils.parametrize nn.utils.rnn optim optim.swa_utils special testing utils utils.data
utils.hooks"""

MODULES: dict[str, tuple[Any, ...]] = {
    "": (_TOP, {name: getattr(aiograd, name) for name in aiograd.__all__}),
    # The same in both
    **{path: (f"aiograd.{path}",) for path in _ALIKE.split()},
    "linalg": (
        "aiograd.linalg",
        _from(_composed, "matrix_rank"),
        _from(_lu, "lu_factor lu_factor_ex lu_solve"),
        {"matmul": aiograd.matmul, "diagonal": lambda A, *, offset=0, dim1=-2, dim2=-1: A.diagonal(offset, dim1, dim2)},
    ),
    "nn": ("aiograd.nn", _MORE_LAYERS, _LAZY, absent("SyncBatchNorm")),
    "nn.functional": (
        "aiograd.nn.functional",
        _from(_composed, "channel_shuffle local_response_norm multi_head_attention_forward"),
        {
            f"{name}_": functools.partial(getattr(F, name), inplace=True)
            for name in ("celu", "elu", "hardtanh", "leaky_relu", "selu", "threshold")
        },
        {"relu_": Tensor.relu_, "upsample": F.interpolate},
        _from(_extras, "grouped_mm gumbel_softmax"),
        _from(_ctc, "ctc_loss"),
    ),
    "nn.init": (
        "aiograd.nn.init",
        {name: getattr(nn.init, f"{name}_") for name in _FILLERS.split()},
        _from(_extras, "_calculate_correct_fan _calculate_fan_in_and_fan_out"),
    ),
    "nn.utils": (
        "aiograd.nn.utils",
        _from(nn.utils.parametrizations, "spectral_norm weight_norm"),
        dict.fromkeys(["remove_spectral_norm", "remove_weight_norm"], _former.remove_norm),
        _from(_extras, "skip_init"),
    ),
    "nn.utils.stateless": (_from(aiograd.func, "functional_call"),),
    "optim.lr_scheduler": (
        "aiograd.optim.lr_scheduler",
        {"_LRScheduler": aiograd.optim.lr_scheduler.LRScheduler},
        absent("CyclicLR MultiplicativeLR"),
    ),
    "distributions": ("aiograd.distributions", absent("Binomial Cauchy Geometric NegativeBinomial Pareto")),
    "distributions.transforms": ("aiograd.distributions.transforms", _from(_transform, "_InverseTransform")),
    "distributions.utils": ("aiograd.distributions.utils", _from(aiograd.distributions.utils, "_sum_rightmost")),
    "utils.checkpoint": (
        "aiograd.utils.checkpoint",
        always(([], []), "get_device_states"),
        always(None, "set_device_states"),
    ),
    "random": (_from(aiograd, "get_rng_state initial_seed manual_seed seed set_rng_state"), _from(_extras, "fork_rng")),
    # Other paths to those
    "nn.modules": ("aiograd.nn", _MORE_LAYERS),
    **_under(
        "nn.modules",
        _LAYERS,
        "aiograd.nn",
        _MORE_LAYERS,
        {"_EXTRA_STATE_KEY_SUFFIX": _extending.EXTRA_STATE, "_IncompatibleKeys": _loading.IncompatibleKeys},
        _from(_normalization, "_BatchNorm _InstanceNorm"),
        {"_ConvNd": _spatial._Filters, "_DropoutNd": _basic._Dropout, "_NormBase": _normalization._RunningNorm},
        _from(_former, "_Loss _WeightedLoss"),
    ),
    "nn.modules.utils": (_extras.TUPLES, _from(_extras, "consume_prefix_in_state_dict_if_present")),
    "nn.common_types": ({f"_size_{count}_t": int | tuple[int, ...] for count in (1, 2, 3, 4, 5, 6, "any")},),
    "nn.parameter": ("aiograd.nn.parameter", always(False, "is_lazy"), _LAZY),
    "nn.utils.clip_grad": ("aiograd.nn.utils",),
    **_under("optim", _OPTIMIZERS, "aiograd.optim"),
    "optim.optimizer": ("aiograd.optim", {"ParamsT": Iterable[Any], "StateDict": dict[str, Any], "required": object()}),
    **_under("distributions", _DISTRIBUTIONS, "aiograd.distributions"),
    **_under("utils.data", "_utils.collate dataloader dataset sampler", "aiograd.utils.data", {"_collate_fn_t": Any}),
    "utils._foreach_utils": (_from(_foreach, "_group_tensors_by_device_and_dtype"),),
    "utils._pytree": (
        _from(_extras, "register_pytree_node tree_flatten tree_leaves tree_map tree_unflatten"),
        {"Context": Any},
        absent("_dict_flatten_with_keys"),
    ),
    "types": ({"Device": aiograd.device | str | int | None, "Number": int | float | bool},),
    "serialization": (_from(_extras, "load"), always(None, "add_safe_globals"), {"safe_globals": nothing}),
    # Not available, or not enabled
    "version": ({"__version__": VERSION, **dict.fromkeys(["cuda", "hip", "xpu"])},),
    **{name: (no_device(),) for name in ("accelerator", "mps", "xpu")},
    "cpu": (always(True, "is_available"), always(1, "device_count"), always(None, "synchronize")),
    "cuda": (
        no_device(),
        {"OutOfMemoryError": MemoryError},
        absent("CUDAGraph Event FloatTensor Stream StreamContext graph"),
    ),
    "cuda.amp": (_AMP | {"autocast": functools.partial(autocast, "cuda")},),
    "amp": (_AMP,),
    **_under("backends", "cuda mkl mkldnn mps", always(False, "is_available is_built")),
    "backends.cudnn": (
        always(False, "is_available"),
        {"flags": nothing, "enabled": False, "benchmark": False, "deterministic": False},
    ),
    "backends.cuda.matmul": ({"allow_tf32": False},),
    "distributed": (
        always(False, "is_available is_initialized"),
        {"ReduceOp": enum.Enum("ReduceOp", "SUM AVG PRODUCT MIN MAX")},
        absent("ProcessGroup all_gather all_reduce get_rank get_world_size"),
    ),
    "compiler": (_COMPILER,),
    "_dynamo": (_COMPILER,),
    "_C": (
        always(None, "_get_tracing_state _log_api_usage_once"),
        {"_get_accelerator": lambda: aiograd.device("cpu"), "_disabled_torch_function_impl": None},
        always(0, "_len_torch_dispatch_stack"),
        {"_are_functorch_transforms_active": _extras.is_transforming},
        absent("Graph Value"),
    ),
    "_C._functorch": (
        {"is_functorch_wrapped_tensor": _extras.is_transforming},
        always(False, "is_legacy_batchedtensor"),
    ),
    "jit": (
        _NOT_TRACED,
        unchanged("export ignore script script_if_tracing unused"),
        {"Final": typing.Final, "annotate": lambda _, value: value},
        absent("ScriptModule trace"),
    ),
    "onnx": (always(False, "is_in_onnx_export"),),
    "overrides": (always(False, "has_torch_function has_torch_function_unary has_torch_function_variadic"),),
    "profiler": ({"record_function": nothing}, absent("ProfilerActivity profile")),
    "autograd.profiler": ({"record_function": nothing},),
    "nn.attention": (
        {
            "sdpa_kernel": nothing,
            "SDPBackend": enum.Enum("SDPBackend", "MATH FLASH_ATTENTION EFFICIENT_ATTENTION CUDNN_ATTENTION"),
        },
    ),
    # Only to be imported
    "_dynamo.eval_frame": (absent("OptimizedModule"),),
    "_dynamo._trace_wrapped_higher_order_op": ({"TransformGetItemToIndex": nothing},),  # vmap indexes by itself
    "_higher_order_ops.associative_scan": (absent("associative_scan"),),
    "_inductor": (),
    "distributed.nn": (),
    "distributed.tensor": (absent("DTensor"),),
    "distributed.fsdp": (absent("FullyShardedDataParallel MixedPrecisionPolicy fully_shard"),),
    "distributed._composable.fsdp": (absent("FSDPModule"),),
    "distributed._tensor.experimental": (absent("implicit_replication"),),
    "distributions.relaxed_bernoulli": (absent("RelaxedBernoulli"),),
    "distributions.wishart": (absent("Wishart"),),
    "fft": (absent("fft ifft"),),
    "futures": (absent("Future collect_all"),),
    "fx": (absent("GraphModule Node Proxy"), unchanged("wrap")),
    "hub": (
        _from(_extras, "get_dir"),
        {"HASH_REGEX": re.compile(r"-([0-9a-f]*)\.")},
        absent("download_url_to_file load load_state_dict_from_url"),
    ),
    "library": ({"custom_op": absent_op}, unchanged("register_autograd register_fake")),
    "nn.attention.flex_attention": (
        absent("AuxRequest BlockMask create_block_mask flex_attention"),
        {"_DEFAULT_SPARSE_BLOCK_SIZE": 128},
    ),
    "multiprocessing": ("multiprocessing",),
    "nn.parallel": (
        _from(_composed, "DataParallel"),
        absent("DistributedDataParallel"),
    ),
    "nn.parallel.scatter_gather": (absent("scatter"),),
    "nn.utils.fusion": (absent("fuse_conv_bn_weights"),),
    "utils.cpp_extension": (absent("load"),),
    "utils.dlpack": (_from(aiograd, "from_dlpack"), absent("to_dlpack")),
    "utils.data.distributed": (absent("DistributedSampler"),),
}
