"""The CUDA plugin on drivers and GPUs other than the usual, against a model of the driver."""

from collections import defaultdict
from ctypes import c_int, c_uint64
from types import SimpleNamespace

import pytest
from hetmem_cuda._pages import REGISTRY

from hetmem.backend import AcceleratorNotFoundError, UnsupportedError

cu = pytest.importorskip("cuda.bindings.driver")

from hetmem_cuda import _compiler, _device, _discovery  # noqa: E402

OK, INVALID = cu.CUresult.CUDA_SUCCESS, cu.CUresult.CUDA_ERROR_INVALID_VALUE
KEYS = cu.CUpointer_attribute
HOST = 1 << 30


class Driver:
    """It maps each registered range at an address of its own, unless an ability says otherwise."""

    def __init__(self):
        self.abilities = defaultdict(int, HOST_REGISTER_SUPPORTED=1, COMPUTE_CAPABILITY_MAJOR=9)
        self.version, self.gives_device_start, self.ranges = 13000, False, {}

    def cuMemHostRegister(self, start, size, flags):
        if any(start < other + n and other < start + size for other, (n, _) in self.ranges.items()):
            return (INVALID,)
        same = self.abilities["CAN_USE_HOST_POINTER_FOR_REGISTERED_MEM"]
        self.ranges[start] = size, start if same else start << 8
        return (OK,)

    def cuMemHostUnregister(self, start):
        del self.ranges[start]

    def pointer_attributes(self, count, keys, places, address):
        known = defaultdict(int)
        for start, (size, mapped) in self.ranges.items():
            if start <= address < start + size:
                first = mapped if self.gives_device_start else start
                known[KEYS.CU_POINTER_ATTRIBUTE_MEMORY_TYPE] = 1
                known[KEYS.CU_POINTER_ATTRIBUTE_RANGE_START_ADDR] = first
                known[KEYS.CU_POINTER_ATTRIBUTE_RANGE_SIZE] = size
                known[KEYS.CU_POINTER_ATTRIBUTE_DEVICE_POINTER] = mapped + address - start
        asked = (c_int * count).from_address(keys), (c_uint64 * count).from_address(places)
        for key, place in zip(*asked, strict=True):
            c_uint64.from_address(place).value = known[KEYS(key)]
        return 0

    def cuDeviceGetAttribute(self, key, device):
        return OK, self.abilities[key.name.removeprefix("CU_DEVICE_ATTRIBUTE_")]

    def cuDriverGetVersion(self):
        return OK, self.version

    def device(self, **abilities):
        self.abilities.update(abilities)
        return _discovery.find_devices([])[0]


@pytest.fixture
def driver(monkeypatch):
    driver = Driver()
    for name in dir(driver):
        if name.startswith("cu"):
            monkeypatch.setattr(cu, name, getattr(driver, name))
    answers = {"cuDeviceGetCount": 1, "cuDeviceGet": 0, "cuDeviceGetName": b"A GPU\0"}
    for name, answer in (answers | {"cuDeviceTotalMem": 1 << 32}).items():
        monkeypatch.setattr(cu, name, lambda *_, answer=answer: (OK, answer))
    monkeypatch.setattr(cu, "cuInit", lambda flags: (OK,))
    context = SimpleNamespace(attempt=lambda function, *arguments: function(*arguments))
    context.direct = driver
    monkeypatch.setattr(_device, "Context", lambda device: context)
    before = list(REGISTRY.pieces)
    yield driver
    assert (driver.ranges, REGISTRY.pieces) == ({}, before)


@pytest.mark.parametrize("gives_device_start", [False, True])
def test_memory_that_is_mapped_at_another_address_is_used_there(driver, gives_device_start):
    driver.gives_device_start = gives_device_start
    device = driver.device()
    assert device.info.shares_host_memory
    whole, part = device.share(HOST, 8192, True), device.share(HOST + 100, 8092, False)
    assert (whole.address, whole.handle) == (HOST, HOST << 8)
    assert (part.address, part.handle) == (HOST + 100, (HOST << 8) + 100)
    for start in (HOST - 64, HOST + 4096):
        with pytest.raises(UnsupportedError, match="maps the two parts apart"):
            device.share(start, 8192, True)
    assert list(driver.ranges) == [HOST]
    device.free(whole)
    device.free(part)


def test_pieces_at_their_host_addresses_make_one_block(driver):
    device = driver.device(CAN_USE_HOST_POINTER_FOR_REGISTERED_MEM=1)
    blocks = [device.share(start, 8192, True) for start in (HOST, HOST + 4096)]
    assert [block.handle for block in blocks] == [HOST, HOST + 4096]
    for block in blocks:
        device.free(block)


@pytest.mark.parametrize("host_page_tables", [0, 1])
def test_a_gpu_that_uses_the_hosts_page_tables_registers_nothing(driver, host_page_tables):
    device = driver.device(
        CAN_USE_HOST_POINTER_FOR_REGISTERED_MEM=1,
        PAGEABLE_MEMORY_ACCESS=1,
        PAGEABLE_MEMORY_ACCESS_USES_HOST_PAGE_TABLES=host_page_tables,
    )
    block = device.share(HOST, 8192, True)
    assert (block.handle, list(driver.ranges)) == (HOST, [] if host_page_tables else [HOST])
    device.free(block)


def test_a_gpu_with_no_opt_in_has_its_plain_local_memory(driver):
    assert driver.device(MAX_SHARED_MEMORY_PER_BLOCK=48 << 10).info.limits.local_memory == 48 << 10


@pytest.mark.parametrize(
    ("version", "nvrtc", "major", "advice"),
    [
        (12020, 12, 5, None),
        (13000, 12, 6, None),
        (12080, 13, 8, r'runs CUDA 12.8.*uninstall nvidia-cuda-nvrtc.*".\[cuda12\]"'),
        (13000, 13, 6, r'\(sm_60\) is too old for NVRTC 13.*".\[cuda12\]"'),
        (12020, 12, 3, "too old for NVRTC 12. Use the opencl backend"),
        (11080, 12, 8, "needs CUDA 12. Update the driver"),
    ],
)
def test_an_older_driver_or_gpu_is_used_or_told_what_to_install(
    driver, monkeypatch, version, nvrtc, major, advice
):
    known = [50, 60, 80] if nvrtc == 12 else [75, 80]
    monkeypatch.setattr(_compiler, "version", lambda: (nvrtc, 9))
    monkeypatch.setattr(_compiler.nvrtc, "nvrtcGetSupportedArchs", lambda: (0, known))
    driver.version = version
    if advice is None:
        assert driver.device(COMPUTE_CAPABILITY_MAJOR=major)._target == f"sm_{major}0"
    else:
        with pytest.raises(AcceleratorNotFoundError, match=advice):
            driver.device(COMPUTE_CAPABILITY_MAJOR=major)
