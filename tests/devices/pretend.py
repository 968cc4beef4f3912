"""A pretend accelerator: it computes on the CPU, and keeps the rules of CUDA and of MPS.

Devices cannot be mixed, NumPy cannot read their tensors, and there is no float64. Each wait of the
host for the device is counted. `install` cannot be undone, so call it in a process of its own.
"""

import contextlib
import functools

import torch
from torch.utils import backend_registration
from torch.utils._python_dispatch import return_and_correct_aliasing

NAME = "gpu"
IS_POSSIBLE = hasattr(backend_registration, "_setup_privateuseone_for_python_backend")

aten, CPU = torch.ops.aten, torch.device("cpu")
waits = []  # the operator of each

_INDEXING = {aten.index, aten.index_put, aten.index_put_, aten._index_put_impl_}
_WAITING = {aten._local_scalar_dense, aten.nonzero, aten.equal, aten.masked_select, aten.bincount}
_FACTORIES = """empty.memory_format empty_strided zeros ones full scalar_tensor eye linspace arange
    arange.start arange.start_step rand randn randint randint.low randperm""".split()  # noqa: SIM905
_FUSED = [f"{kind}{cell}" for kind in ("gru", "lstm", "rnn_tanh") for cell in ("", "_cell")]
_libraries = []


class Module:
    """`torch.gpu`: two devices, each with a generator."""

    def __init__(self):
        self.generators, self.current = [torch.Generator(), torch.Generator()], 0

    def is_available(self):
        return True

    is_initialized = is_available

    def _is_in_bad_fork(self):
        return False

    def device_count(self):
        return len(self.generators)

    def current_device(self):
        return self.current

    @contextlib.contextmanager
    def device(self, device):
        before, self.current = self.current, device.index
        yield
        self.current = before

    def manual_seed(self, seed):
        self.generators[self.current].manual_seed(seed)

    def manual_seed_all(self, seed):
        for generator in self.generators:
            generator.manual_seed(seed)

    def get_rng_state(self, device):
        return self.generators[getattr(device, "index", device)].get_state()

    def set_rng_state(self, state, device):
        self.generators[getattr(device, "index", device)].set_state(state)

    def get_amp_supported_dtype(self):
        return [torch.bfloat16]


class OnDevice(torch.Tensor):
    __torch_function__ = torch._C._disabled_torch_function_impl

    def __new__(cls, values, device):
        if values.dtype is torch.float64:
            raise TypeError(f"{device} has no float64")
        layout = dict(strides=values.stride(), storage_offset=values.storage_offset())
        self = cls._make_wrapper_subclass(
            cls, values.shape, dtype=values.dtype, device=device, **layout
        )
        self.held = values
        return self

    @classmethod
    def __torch_dispatch__(cls, operator, types, args=(), kwargs=None):
        return _run(operator, *args, **kwargs or {})

    def numpy(self, *, force=False):
        if not force:
            raise TypeError(f"can't convert {self.device} device type tensor to numpy")
        return self.detach().cpu().numpy()

    def tolist(self):
        return self.detach().cpu().tolist()

    def __repr__(self):
        return f"{self.held} on {self.device}"

    def __reduce_ex__(self, protocol):
        is_parameter = isinstance(self, torch.nn.Parameter)
        return _rebuilt, (self.held.clone(), self.device, self.requires_grad, is_parameter)

    def __deepcopy__(self, memo):
        rebuild, arguments = self.__reduce_ex__(0)
        return memo.setdefault(id(self), rebuild(*arguments))


def install():
    """Adds the device, with no mode that watches operators: recurl would notice one."""
    backend_registration._setup_privateuseone_for_python_backend(NAME, Module())
    torch.autograd.set_multithreading_enabled(False)
    _libraries.append(library := torch.library.Library("aten", "IMPL"))
    for name in _FACTORIES:
        packet, _, overload = name.partition(".")
        operator = getattr(getattr(aten, packet), overload or "default")
        library.impl(name, functools.partial(_run, operator), "PrivateUse1")
    library.impl("_to_copy", functools.partial(_run, aten._to_copy.default), "PrivateUse1")
    for name in "tensor", "as_tensor":
        setattr(torch, name, functools.partial(_from_data, getattr(torch, name)))
    for name in _FUSED:
        fused = functools.partial(_as_cudnn, getattr(torch, name))
        setattr(torch._VF, name, fused)
        setattr(torch, name, fused)


def _rebuilt(values, device, requires_grad, is_parameter):
    tensor = OnDevice(values, device)
    return torch.nn.Parameter(tensor, requires_grad) if is_parameter else tensor


def _mapped(function, tree):
    if isinstance(tree, list | tuple):
        return type(tree)([_mapped(function, part) for part in tree])
    return function(tree) if isinstance(tree, torch.Tensor) else tree


def _tensors(tree):
    _mapped((found := []).append, tree)
    return found


def _held(tree):
    return _mapped(lambda x: x.held if isinstance(x, OnDevice) else x, tree)


def _run(operator, *args, **kwargs):
    kind, tensors = operator.overloadpacket, _tensors([args, list(kwargs.values())])
    own = [x for x in tensors if isinstance(x, OnDevice)]
    target = kwargs.get("device") or own[0].device
    target = torch.device(NAME, torch.gpu.current) if target == torch.device(NAME) else target
    _check(kind, args, kwargs, tensors, target)
    plain = {name: CPU if name == "device" else _held(value) for name, value in kwargs.items()}
    if torch.Tag.nondeterministic_seeded in operator.tags:
        with torch.random.fork_rng([]):
            torch.set_rng_state(torch.gpu.get_rng_state(target))
            result = operator(*_held(args), **plain)
            torch.gpu.set_rng_state(torch.get_rng_state(), target)
    else:
        result = operator(*_held(args), **plain)
    if kind is aten.copy_:
        return args[0]
    if target == CPU:
        return result
    result = _mapped(lambda x: OnDevice(x, target), result)
    if kind is aten._pack_padded_sequence:
        return result[0], result[1].held
    if any(returned.alias_info for returned in operator._schema.returns):
        return return_and_correct_aliasing(operator, args, kwargs, result)
    return result


def _check(kind, args, kwargs, tensors, target):
    """Refuses mixed devices, and counts the operators that make the host wait."""
    if kind in (aten.copy_, aten._to_copy):
        is_queued = kwargs.get("non_blocking") or args[2:] == (True,)
        if not is_queued and (target == CPU or any(x.is_cpu for x in tensors)):
            waits.append(kind)
        return
    if kind in _INDEXING:
        indices = _tensors(args[1])
        if any(index.dtype is torch.bool or index.is_cpu for index in indices):
            waits.append(kind)
        tensors = [x for x in args if isinstance(x, torch.Tensor)]
        tensors += [index for index in indices if not index.is_cpu]
    if kind in _WAITING:
        waits.append(kind)
    devices = {x.device for x in tensors if x.ndim or not x.is_cpu}
    if len(devices) > 1 and kind is not aten._pack_padded_sequence:
        raise RuntimeError(f"{kind}: expected all tensors on the same device, not {devices}")


def _from_data(make, data, *args, device=None, **kwargs):
    if isinstance(data, torch.Tensor) or NAME not in str(device):
        return make(data, *args, device=device, **kwargs)
    return make(data, *args, **kwargs).to(device)


def _as_cudnn(function, *args):
    """All but the sizes of a packed batch must be on the device."""
    devices = {x.device for x in _tensors(args) if x.is_floating_point()}
    if len(devices) > 1:
        raise RuntimeError(f"Input, state and weights are not on the same device: {devices}")
    (device,), before = devices, len(waits)
    result = _mapped(lambda x: x.to(device), function(*_mapped(torch.Tensor.cpu, args)))
    del waits[before:]
    return result
