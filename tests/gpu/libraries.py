"""GPU arrays for the scenarios: those of torch, CuPy and Numba, or those of the stand-in driver.

Each library has ``array`` and ``host``, which copy at once; ``fill_later``, which queues a slow
kernel on a stream of its own; and ``busy``, a block during which that stream stands still. Its
arguments are pairs of an array and a value, which are filled in when the block has ended.
"""

import ctypes
import sys
from contextlib import contextmanager
from ctypes import byref, c_double, c_int, c_int64, c_size_t, c_uint64, c_void_p
from types import SimpleNamespace

import numpy as np

from aiompi.datatypes import dlpack

KERNEL_TIME = 0.004
new_capsule = ctypes.PYFUNCTYPE(ctypes.py_object, c_void_p, ctypes.c_char_p, c_void_p)(
    ("PyCapsule_New", ctypes.pythonapi)
)


class StandInArray:
    """``shadow`` is a view with its layout, of a host array that stands for its allocation."""

    def __init__(self, library, address, whole, shadow, device):
        self.library, self.base, self.whole, self.shadow = library, address, whole, shadow
        self.device, self.readonly = device, False
        self.shape, self.dtype = shadow.shape, shadow.dtype
        self.address = address + shadow.ctypes.data - whole.ctypes.data
        self.exported = []

    def view(self, change):
        return type(self)(self.library, self.base, self.whole, change(self.shadow), self.device)

    def __getitem__(self, index):
        return self.view(lambda shadow: shadow[index])

    @property
    def T(self):
        return self.view(np.transpose)


class InterfaceArray(StandInArray):
    """It stands for Numba's array."""

    def copy_to_host(self):
        self.library.synchronize()
        return self.library.host(self)

    @property
    def __cuda_array_interface__(self):
        interface = self.shadow.__array_interface__
        stream = self.library.streams[self.device].value
        return interface | {"data": (self.address, self.readonly), "version": 3, "stream": stream}


InterfaceArray.__name__, InterfaceArray.__module__ = "DeviceNDArray", "numba.cuda.cudadrv"


class DLPackArray(StandInArray):
    def __dlpack_device__(self):
        return 2, self.device

    def __dlpack__(self, *, stream=None, max_version=None):
        library, shadow, event = self.library, self.shadow, c_void_p()
        if library.current_device() != self.device:
            raise BufferError("Can't export from another device than the current one")
        library.call("cuEventCreate", byref(event), 2)
        library.call("cuEventRecord", event, library.streams[self.device])
        if library.driver.cuStreamQuery(library.streams[self.device]):
            library.call("cuStreamWaitEvent", c_void_p(stream), event, 0)
        header = dlpack.VersionedHeader(version=(1, 0), flags=self.readonly)
        tensor, numbers = header.tensor, c_int64 * shadow.ndim
        tensor.data, tensor.byte_offset = self.address - 8, 8
        tensor.device[:], tensor.ndim = (2, self.device), shadow.ndim
        tensor.code = {"i": 0, "u": 1, "f": 2, "V": 4, "c": 5, "b": 6}[shadow.dtype.kind]
        tensor.bits, tensor.lanes = 8 * shadow.itemsize, 1
        tensor.shape = numbers(*shadow.shape)
        if not shadow.flags.c_contiguous:
            tensor.strides = numbers(*[stride // shadow.itemsize for stride in shadow.strides])
        self.exported.append(header)
        return new_capsule(ctypes.addressof(header), dlpack.VERSIONED, None)


class StandIn:
    """No context is current between its calls, as in a thread that has made no CUDA call."""

    real, reverses, transposes = False, True, True

    def __init__(self, kind, device):
        self.kind, self.device = kind, device
        self.driver = ctypes.CDLL("libcuda.so.1")
        self.call("cuInit", 0)
        self.streams = [c_void_p(), c_void_p()]
        for number, stream in enumerate(self.streams):
            with self.on(number):
                self.call("cuStreamCreate", byref(stream), 1)
        sys.modules["numba.cuda"] = SimpleNamespace(to_device=self.array_for_objects)

    def call(self, name, *arguments):
        result = getattr(self.driver, name)(*arguments)
        assert result == 0, (name, result)

    def counter(self, name):
        return c_size_t.in_dll(self.driver, f"standin_{name}").value

    def current_device(self):
        device = c_int()
        return None if self.driver.cuCtxGetDevice(byref(device)) else device.value

    @contextmanager
    def on(self, device):
        context = c_void_p()
        self.call("cuDevicePrimaryCtxRetain", byref(context), device)
        self.call("cuCtxPushCurrent_v2", context)
        try:
            yield
        finally:
            self.call("cuCtxPopCurrent_v2", byref(context))

    def empty(self, shape, dtype=float):
        whole, address = np.empty(shape, dtype), c_uint64()
        with self.on(self.device):
            self.call("cuMemAlloc_v2", byref(address), c_size_t(max(1, whole.nbytes)))
        return self.kind(self, address.value, whole, whole, self.device)

    def array(self, values):
        values = np.asarray(values, order="C")
        array = self.empty(values.shape, values.dtype)
        self._copy(array, array.base, values.ctypes.data)
        return array

    def array_for_objects(self, values):
        array = self.array(values)
        return InterfaceArray(self, array.base, array.whole, array.shadow, self.device)

    def _copy(self, array, target, source):
        """On the legacy stream, which waits for nothing else."""
        with self.on(array.device):
            size = c_size_t(array.whole.nbytes)
            self.call("cuMemcpyAsync", c_uint64(target), c_uint64(source), size, None)

    def host(self, array):
        self._copy(array, array.whole.ctypes.data, array.base)
        return np.array(array.shadow)

    def device_of(self, array):
        return array.device

    def fill_later(self, array, value):
        """``array`` is contiguous."""
        data = np.full(array.shape, value, array.dtype)
        where = c_uint64(array.address), c_void_p(data.ctypes.data), c_size_t(data.nbytes)
        with self.on(self.device):
            self.call("standin_kernel", self.streams[self.device], c_double(KERNEL_TIME), *where)

    def synchronize(self):
        with self.on(self.device):
            self.call("cuStreamSynchronize", self.streams[self.device])

    @contextmanager
    def busy(self, *fills):
        self.driver.standin_hold(self.streams[self.device], 1)
        for array, value in fills or [(self.empty(1), 0)]:
            self.fill_later(array, value)
        try:
            yield
        finally:
            self.driver.standin_hold(self.streams[self.device], 0)


class Real:
    """A library on a real GPU. ``stream`` is the handle of the stream that its arrays name."""

    real, reverses, transposes = True, False, True

    def __init__(self):
        self.driver = ctypes.CDLL("libcuda.so.1")
        self.stream, self.sources = self.use_own_stream(), []

    def call(self, name, *arguments):
        result = getattr(self.driver, name)(*arguments)
        assert result == 0, (name, result)

    def empty(self, shape, dtype=float):
        return self.array(np.empty(shape, dtype))

    def array_for_objects(self, values):
        return self.array(values)

    def synchronize(self):
        self.call("cuStreamSynchronize", c_void_p(self.stream))

    def _fill_after(self, function, argument, fills):
        """A function of the C library takes the place of a slow kernel."""
        sources = [self.array(np.full_like(self.host(array), value)) for array, value in fills]
        self.sources = sources  # the earlier ones have been copied
        self.call("cuLaunchHostFunc", c_void_p(self.stream), function, argument)
        for (array, _), source in zip(fills, sources, strict=True):
            ends = [c_uint64(each.__cuda_array_interface__["data"][0]) for each in (array, source)]
            self.call("cuMemcpyAsync", *ends, c_size_t(array.nbytes), c_void_p(self.stream))

    def fill_later(self, array, value):
        self._fill_after(ctypes.CDLL(None).usleep, c_void_p(40_000), [(array, value)])

    @contextmanager
    def busy(self, *fills):
        """The stream waits for a semaphore. Make and read arrays only outside the block."""
        libc, semaphore = ctypes.CDLL(None), ctypes.create_string_buffer(64)
        libc.sem_init(semaphore, 0, 0)
        self.synchronize()
        self._fill_after(libc.sem_wait, semaphore, fills)
        try:
            yield
        finally:
            libc.sem_post(semaphore)
            self.synchronize()


class Torch(Real):
    def __init__(self, rank):
        import torch

        self.torch, self.device = torch, rank % torch.cuda.device_count()
        torch.cuda.set_device(self.device)
        super().__init__()

    def use_own_stream(self):
        self.torch.cuda.set_stream(self.torch.cuda.Stream())
        return self.torch.cuda.current_stream().cuda_stream

    def array(self, values):
        return self.torch.from_numpy(np.array(values, order="C")).cuda()

    def host(self, array):
        return array.cpu().numpy()

    def device_of(self, array):
        return array.device.index


class CuPy(Real):
    reverses = True

    def __init__(self, rank):
        import cupy

        self.cupy, self.device = cupy, rank % cupy.cuda.runtime.getDeviceCount()
        cupy.cuda.Device(self.device).use()
        super().__init__()

    def use_own_stream(self):
        self.own = self.cupy.cuda.Stream(non_blocking=True)
        self.own.use()
        return self.own.ptr

    def array(self, values):
        array = self.cupy.asarray(np.array(values, order="C"))
        self.synchronize()
        return array

    def host(self, array):
        return array.get()

    def device_of(self, array):
        return array.device.id


class Numba(Real):
    transposes = False  # its `T` is a copy

    def __init__(self, rank):
        from numba import cuda

        self.cuda, self.device = cuda, rank % len(cuda.gpus)
        cuda.select_device(self.device)
        super().__init__()

    def use_own_stream(self):
        self.own = self.cuda.stream()
        handle = self.own.handle
        return int(getattr(handle, "value", handle))

    def array(self, values):
        array = self.cuda.to_device(np.array(values, order="C"), stream=self.own)
        self.synchronize()
        return array

    def host(self, array):
        values = array.copy_to_host()
        self.synchronize()
        return values

    def device_of(self, array):
        from aiompi.datatypes.cuda.driver import device_at, device_numbered

        found = device_at(array.__cuda_array_interface__["data"][0])
        return self.device if found is device_numbered(self.device) else None


def library(name, rank):
    if name == "stand-in":  # so each call has both protocols, and both of its GPUs
        return StandIn((InterfaceArray, DLPackArray)[rank == 1], rank // 2)
    return {"torch": Torch, "cupy": CuPy, "numba": Numba}[name](rank)
