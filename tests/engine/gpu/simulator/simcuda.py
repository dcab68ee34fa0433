"""Simulated CUDA devices on torch's CPU wheel. Importing this installs them.

Every operation runs at once, on the CPU. Streams only keep account of what a real device would be
sure to have finished, so a missed synchronisation is found whatever the timing.
"""

import contextlib
import ctypes
import functools
import os
import subprocess
import tempfile
import threading
import time
import types
from collections import Counter
from pathlib import Path

import torch
from torch.utils._pytree import tree_leaves, tree_map_only

aten, CPU = torch.ops.aten, torch.device("cpu")
COMPOSITE = torch._C.DispatchKey.CompositeImplicitAutograd
CONVOLUTIONS = {aten.convolution.default, aten._convolution.default}
TAKE_HOST_TENSORS = {aten.copy_, aten.index, aten.index_put, aten.index_put_, aten._index_put_impl_}
WAIT_FOR_THE_DEVICE = {aten._local_scalar_dense, aten.equal, aten.nonzero, aten.masked_select}


def _setting(name, default):
    return int(float(os.environ.get(name, default)))


S = types.SimpleNamespace(
    gpus=_setting("SIM_GPUS", 1),
    total=_setting("SIM_BYTES", 8e9),
    busy=_setting("SIM_BUSY_BYTES", 0),  # another program's, until `mem_get_info` has seen them
    tf32_from=_setting("SIM_TF32_FROM", 0),  # cuDNN chooses by shape: smaller inputs get float32
    fraction=1.0,
    used=Counter(),
    peak=Counter(),
    finished=Counter(),  # for each stream, the steps that the host has waited for
    streams=[],
    problems=[],
    lock=threading.RLock(),
)


def _problem(text):
    S.problems.append(text)
    if path := os.environ.get("SIM_LOG"):
        with Path(path).open("a") as log:
            print(text, file=log)


# Streams and events


class _Thread(threading.local):
    """A thread's current device, streams and last error."""

    def __init__(self):
        self.index, self.streams, self.error = 0, {}, ""


_here = _Thread()


def _index(device=None):
    index = device if device is None or isinstance(device, int) else torch.device(device).index
    if index is not None and index >= S.gpus:
        raise RuntimeError("CUDA error: invalid device ordinal")
    return _here.index if index is None or index < 0 else index


class Event:
    """Simulates `torch.cuda.Event`."""

    def __init__(self, *_, **__):
        self.after, self.time = Counter(), None

    def record(self, stream=None):
        with S.lock:
            self.after, self.time = (stream or current_stream()).after.copy(), time.perf_counter()

    def wait(self, stream=None):
        with S.lock:
            (stream or current_stream()).after |= self.after

    def synchronize(self):
        with S.lock:
            S.finished |= self.after

    def query(self):
        self.synchronize()
        return True

    def elapsed_time(self, end):
        return 1000 * (end.time - self.time)


class Stream:
    """`after` holds, for each stream, the steps that are over before this one's next."""

    def __init__(self, device=None, priority=0):
        self.device, self.after = torch.device("cuda", _index(device)), Counter()
        self.name = f"{'a side' if len(S.streams) >= S.gpus else 'the default'} stream"
        S.streams.append(self)

    def record_event(self, event=None):
        event = event or Event()
        event.record(self)
        return event

    def wait_event(self, event):
        event.wait(self)

    def wait_stream(self, other):
        other.record_event().wait(self)

    def synchronize(self):
        self.record_event().synchronize()

    def query(self):
        return self.record_event().query()


def default_stream(device=None):
    return S.streams[_index(device)]


def current_stream(device=None):
    return _here.streams.get(_index(device)) or default_stream(device)


def set_device(device):
    _here.index = _index(device)


def synchronize(device=None):
    for each in S.streams:
        if each.device.index == _index(device):
            each.synchronize()


class OnDevice:
    """Simulates `torch.cuda.device`."""

    def __init__(self, device):
        self.idx = _index(device)

    def __enter__(self):
        self.before, _here.index = _here.index, self.idx

    def __exit__(self, *_):
        _here.index = self.before


@contextlib.contextmanager
def on_stream(stream):
    before = _here.index, _here.streams
    if stream:
        _here.index, _here.streams = stream.device.index, before[1] | {stream.device.index: stream}
    try:
        yield
    finally:
        _here.index, _here.streams = before


# Memory


class Memory:
    """One allocation, which views share. It is pinned host memory if `device` is the CPU."""

    def __init__(self, device, size):
        self.device, self.size, self.safe = device, 0, None
        self.written, self.touched = Counter(), Counter()  # each stream's last such step
        if device != CPU:
            with S.lock:
                if S.used[device.index] + size > min(S.total * S.fraction, S.total - S.busy):
                    raise torch.OutOfMemoryError(
                        f"CUDA out of memory. Tried to allocate {size / 2**20:.2f} MiB."
                    )
                self.size, self.safe = size, {current_stream(device)}
                S.used[device.index] += size
                S.peak[device.index] = max(S.peak[device.index], S.used[device.index])
                self.owner = current_stream(device)

    def use(self, stream, what, writes):
        """On a stream, or by the host if that is None."""
        over = S.finished | stream.after if stream else S.finished
        for other in (self.touched if writes else self.written) - over:
            kind = "pinned" if self.device == CPU else "device"
            user = stream.name if stream else "the host"
            _problem(f"{what}: {user} uses {kind} memory without waiting for {other.name}")
        if stream:
            self.touched[stream] = stream.after[stream]
            if writes:
                self.written[stream] = stream.after[stream]

    def __del__(self):
        if self.safe and S:
            with S.lock:
                S.used[self.device.index] -= self.size
                for other in (self.touched - (S.finished | self.owner.after)).keys() - self.safe:
                    _problem(f"memory is freed while {other.name} uses it, with no record_stream")


def mem_get_info(device=None):
    busy, S.busy = S.busy, 0
    return S.total - busy - S.used[_index(device)], S.total


def reset_peak_memory_stats(device=None):
    S.peak[_index(device)] = S.used[_index(device)]


# Tensors


class Sim(torch.Tensor):
    """A tensor on a GPU or in pinned memory. Its values are in `host`."""

    __torch_function__ = torch._C._disabled_torch_function_impl

    @staticmethod
    def __new__(cls, host, memory):
        self = torch.Tensor._make_wrapper_subclass(
            cls, host.shape, host.stride(), host.storage_offset(), dtype=host.dtype,
            device=memory.device,
        )  # fmt: skip
        self.host, self.memory = host, memory
        return self

    @classmethod
    def __torch_dispatch__(cls, op, types, args=(), kwargs=None):
        kwargs = kwargs or {}
        try:
            if torch._C._dispatch_has_kernel_for_dispatch_key(op.name(), COMPOSITE):
                return op._op_dk(COMPOSITE, *args, **kwargs)  # inference mode leaves these whole
            if op is aten._to_copy.default:
                return _to_copy(*args, **kwargs)
            return _run(op, args, kwargs)
        except Exception as error:
            _here.error = str(error)
            raise

    @property
    def data(self):
        return self.detach()

    @data.setter
    def data(self, other):
        torch.Tensor.data.__set__(self, other)
        self.host, self.memory = other.host, other.memory

    def numpy(self, force=False):
        if self.is_cuda and not force:
            raise TypeError(f"can't convert {self.device} device type tensor to numpy.")
        if self.is_cuda:
            return self.detach().cpu().numpy()
        with S.lock:
            self.memory.use(None, "numpy", writes=True)
        return self.host.numpy()

    def tolist(self):
        return self.detach().to(CPU, copy=True).tolist()

    def is_pinned(self):
        return not self.is_cuda

    def record_stream(self, stream):
        self.memory.safe.add(stream)

    def __deepcopy__(self, memo):
        twin = self.detach().clone().requires_grad_(self.requires_grad)
        twin._is_param = isinstance(self, torch.nn.Parameter)
        return twin

    def __repr__(self):
        return f"{self.host!r} on {self.device}"


def _place(host, device):
    device = torch.device("cuda", _index(device)) if device.type == "cuda" else device
    return Sim(host, Memory(device, host.untyped_storage().nbytes()))


def _to_copy(source, device=None, non_blocking=False, **kwargs):
    device = device or source.device
    target = torch.empty_like(source.host, **kwargs | {"pin_memory": None})
    if device.type == "meta":
        return target.to(device)
    if device.type == "cuda" or (non_blocking and source.is_cuda):
        target = _place(target, device)
    return target.copy_(source, non_blocking)


def _device_of(op, tensors):
    devices = [t.device for t in tensors if t.is_cuda]
    if op.overloadpacket not in TAKE_HOST_TENSORS:
        devices += [t.device for t in tensors if t.ndim]
    if op is not aten.copy_.default and len(set(devices)) > 1:
        found = " and ".join(sorted(set(map(str, devices))))
        raise RuntimeError(
            "Expected all tensors to be on the same device, but found at least two devices, "
            f"{found}! (in {op})"
        )
    return devices[0] if devices else CPU


def _waits(op, args, tensors):
    if op is not aten.copy_.default:
        return op.overloadpacket in WAIT_FOR_THE_DEVICE
    non_blocking = len(args) > 2 and args[2]
    crosses = tensors[0].is_cuda != tensors[1].is_cuda
    return crosses and not (non_blocking and isinstance(tensors[0], Sim))


def _run(op, args, kwargs):
    tensors = [t for t in tree_leaves((args, kwargs)) if isinstance(t, torch.Tensor)]
    sims, device = [t for t in tensors if isinstance(t, Sim)], _device_of(op, tensors)
    given = dict(zip((a.name for a in op._schema.arguments), args, strict=False)) | kwargs
    changed = tree_leaves([given.get(a.name) for a in op._schema.arguments if a.is_write])
    host_args, host_kwargs = tree_map_only(Sim, lambda t: t.host, (args, kwargs))
    target, pins = kwargs.get("device") or device, kwargs.get("pin_memory")
    if target.type == "cuda" or pins:
        host_kwargs = {k: v for k, v in host_kwargs.items() if k not in ("device", "pin_memory")}
    kernel = functools.partial(_convolve, op) if op in CONVOLUTIONS and device != CPU else op
    fresh = []

    def wrap(host):
        for t in changed:
            if getattr(t, "host", t) is host:
                if isinstance(t, Sim) and (t.shape, t.stride()) != (host.shape, host.stride()):
                    with torch.inference_mode(t.is_inference()):
                        t.data = Sim(host, t.memory)
                return t
        for t in sims:
            if torch._C._is_alias_of(t.host, host):
                with torch.inference_mode(t.is_inference()):
                    return Sim(host, t.memory)
        if target.type != "cuda" and not pins:
            return host
        fresh.append(_place(host, target))
        return fresh[-1]

    result = tree_map_only(torch.Tensor, wrap, kernel(*host_args, **host_kwargs))
    if not op.is_view and "empty" not in op.name():
        stream = None if device == CPU else current_stream(device)
        with S.lock:
            if stream:
                stream.after[stream] += 1
            for t in sims + fresh:
                t.memory.use(stream, op, writes=any(t is other for other in changed + fresh))
        if stream and _waits(op, args, tensors):
            stream.synchronize()
    return result


def _convolve(op, x, weight, bias, *rest):
    """As tensor cores do it: rounded factors, summed in float32."""
    if x.dtype != weight.dtype:
        raise RuntimeError(f"Input type ({x.dtype}) and weight type ({weight.dtype}) should match")
    if x.dtype in (torch.float16, torch.bfloat16):
        bias = None if bias is None else bias.float()
        return op(x.float(), weight.float(), bias, *rest).to(x.dtype)
    tf32 = x.dtype == torch.float32 and torch.backends.cudnn.conv.fp32_precision == "tf32"
    if tf32 and x.numel() >= S.tf32_from:
        x, weight = ((t.view(torch.int32) + 2**12 & -(2**13)).view(t.dtype) for t in (x, weight))
    return op(x, weight, bias, *rest)


# Installing


def _load_guard():
    """`torch._C._ensureCUDADeviceGuardSet` would do, but has no effect on a CPU wheel."""
    source, root = Path(__file__).with_name("guard.cpp"), Path(torch.__file__).parent
    cache = Path(tempfile.gettempdir(), f"simcuda-{os.getuid()}")
    cache.mkdir(mode=0o700, exist_ok=True)
    if cache.stat().st_uid != os.getuid():
        raise PermissionError(f"{cache} is another user's")
    built = cache / f"guard-{torch.__version__}.so"
    if not built.exists():
        partial = cache / f"{os.getpid()}.so"
        flags = ["-std=c++20", "-shared", "-fPIC", f"-I{root}/include", f"-L{root}/lib"]
        subprocess.run(["g++", *flags, source, "-lc10", "-o", partial], check=True)
        partial.replace(built)
    ctypes.CDLL(str(built))


def _allocate(op, *args, device, pin_memory=None, **kwargs):
    return _place(op(*args, **kwargs), device)


def _pin(tensor):
    if tensor.is_cuda:
        raise RuntimeError("cannot pin a CUDA tensor: only dense CPU tensors can be pinned")
    return tensor if isinstance(tensor, Sim) else _place(tensor.clone(), CPU)


def _patch_factory(name):
    """The CPU's own kernel would refuse `pin_memory`."""
    make = getattr(torch, name)

    @functools.wraps(make)
    def patched(*args, pin_memory=False, **kwargs):
        return _pin(make(*args, **kwargs)) if pin_memory else make(*args, **kwargs)

    torch.jit._builtins._register_builtin(patched, f"aten::{name}")
    setattr(torch, name, patched)


def _load_script(file, map_location=None, *args, _load=torch.jit.load, **kwargs):
    """torch's own loader would swap storages behind the back of `Sim`."""
    if map_location is None or torch.device(map_location).type != "cuda":
        return _load(file, map_location, *args, **kwargs)
    script = _load(file, CPU, *args, **kwargs).to(map_location)
    for module in script.modules():
        for name in module._c._method_names():
            for node in module._c._get_method(name).graph.findAllNodes("prim::Constant"):
                if node.hasAttribute("value") and node.kindOf("value") == "t":
                    node.t_("value", node.t("value").to(map_location))
                    node.output().setType(torch.TensorType.get())
    return script


def _call_script(*args, _call=torch.ScriptMethod.__call__, **kwargs):
    """TorchScript drops the text of errors that are raised in Python."""
    try:
        return _call(*args, **kwargs)
    except RuntimeError as error:
        if not str(error).rstrip().endswith("RuntimeError:"):
            raise
        raise RuntimeError(f"{str(error).rstrip()} {_here.error}\n") from None


def _install():
    _load_guard()
    for index in range(S.gpus):
        Stream(index)
    for op in (aten.empty.memory_format, aten.empty_strided.default):  # all other factories' base
        _library.impl(op, functools.partial(_allocate, op), "CUDA")
    # `torch.tensor` and indexing by a list upload with `__torch_dispatch__` switched off.
    _library.impl(aten.copy_.default, lambda *args: _run(aten.copy_.default, args, {}), "CUDA")
    for name in ("empty", "empty_like", "zeros"):
        _patch_factory(name)
    torch.Tensor.pin_memory = _pin
    torch.jit.load, torch.ScriptMethod.__call__ = _load_script, _call_script
    # So that `Module.to` makes new parameters: a plain one can't take a `Sim` as its data.
    compatible = torch._has_compatible_shallow_copy_type
    torch._has_compatible_shallow_copy_type = lambda input, from_: (  # dynamo checks these names
        isinstance(input, Sim) == isinstance(from_, Sim) and compatible(input, from_)
    )
    vars(torch.cuda).update(
        Event=Event,
        Stream=Stream,
        _lazy_init=lambda: None,
        current_device=lambda: _here.index,
        current_stream=current_stream,
        default_stream=default_stream,
        device=OnDevice,
        device_count=lambda: S.gpus,
        empty_cache=lambda: None,
        get_device_capability=lambda device=None: (8, 0),
        get_device_name=lambda device=None: "Simulated GPU",
        get_rng_state=lambda device=None: torch.zeros(1, dtype=torch.uint8),
        is_available=lambda: S.gpus > 0,
        is_bf16_supported=lambda including_emulation=True: True,
        is_current_stream_capturing=lambda: False,
        max_memory_allocated=lambda device=None: S.peak[_index(device)],
        mem_get_info=mem_get_info,
        memory_allocated=lambda device=None: S.used[_index(device)],
        memory_reserved=lambda device=None: S.used[_index(device)],
        reset_peak_memory_stats=reset_peak_memory_stats,
        set_device=set_device,
        set_per_process_memory_fraction=lambda share, device=None: setattr(S, "fraction", share),
        set_rng_state=lambda state, device=None: None,
        stream=on_stream,
        synchronize=synchronize,
    )


_library = torch.library.Library("aten", "IMPL")
_install()
