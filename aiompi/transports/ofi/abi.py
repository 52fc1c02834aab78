"""The part of libfabric's binary interface that we use, which is the same in 1.17 and 2.x.

Names are those of the C headers, against which a test checks every number here.
"""

import ctypes
import functools
from ctypes import POINTER, Structure, c_char_p, c_int, c_size_t, c_ssize_t, c_uint32, c_uint64
from ctypes import c_void_p as pointer
from typing import Any

from aiompi.leaf.function import word_function

OLDEST_VERSION = 1 << 16 | 17
API_VERSION = 1 << 16 | 18
"""Requested if the library has it. With an older version, efa does not use RDMA on some devices."""

FI_MSG = 1 << 1
FI_RMA = 1 << 2
FI_TAGGED = 1 << 3
FI_ATOMIC = 1 << 4
FI_READ = 1 << 8
FI_WRITE = 1 << 9
FI_RECV = 1 << 10
FI_SEND = 1 << 11
FI_REMOTE_READ = 1 << 12
FI_REMOTE_WRITE = 1 << 13
FI_MULTI_RECV = 1 << 16
FI_COMPLETION = 1 << 24
FI_DELIVERY_COMPLETE = 1 << 28
FI_HMEM = 1 << 47
FI_SOURCE = 1 << 57
FI_CONTEXT2 = 1 << 52
FI_CONTEXT = 1 << 59
FI_ADDR_UNSPEC = (1 << 64) - 1

FI_MR_BASIC = 1
FI_MR_LOCAL = 1 << 2
FI_MR_VIRT_ADDR = 1 << 4
FI_MR_ALLOCATED = 1 << 5
FI_MR_PROV_KEY = 1 << 6
FI_MR_ENDPOINT = 1 << 9
FI_MR_HMEM = 1 << 10

FI_EP_RDM = 3
FI_AV_MAP, FI_AV_TABLE = 1, 2
FI_PROGRESS_AUTO, FI_PROGRESS_MANUAL = 1, 2
FI_THREAD_DOMAIN = 3
FI_RM_ENABLED = 2
FI_CQ_FORMAT_DATA = 3
FI_WAIT_NONE, FI_WAIT_FD = 0, 3
FI_GETWAIT, FI_ENABLE = 5, 6
FI_SOCKADDR, FI_SOCKADDR_IN, FI_SOCKADDR_IN6 = 1, 2, 3
FI_BUS_PCI = FI_LINK_DOWN = 1
FI_OPT_ENDPOINT = FI_OPT_MIN_MULTI_RECV = 0

FI_EAGAIN = 11
FI_ENOMEM = 12
FI_EBUSY = 16
FI_ENOSYS = 38
FI_ENODATA = 61
FI_EAVAIL = 259
FI_ENOKEY = 266

FI_INT8, FI_UINT8, FI_INT16, FI_UINT16, FI_INT32, FI_UINT32, FI_INT64, FI_UINT64 = range(8)
FI_FLOAT, FI_DOUBLE, FI_FLOAT_COMPLEX, FI_DOUBLE_COMPLEX = range(8, 12)
FI_MIN, FI_MAX, FI_SUM, FI_PROD, FI_LOR, FI_LAND, FI_BOR, FI_BAND, FI_LXOR, FI_BXOR = range(10)
FI_ATOMIC_READ, FI_ATOMIC_WRITE, FI_CSWAP = range(10, 13)


def _fields(*groups: tuple[Any, str]) -> list[tuple[str, Any]]:
    return [(name, kind) for kind, names in groups for name in names.split()]


class fi_tx_attr(Structure):
    _fields_ = _fields(
        (c_uint64, "caps mode op_flags msg_order comp_order"),
        (c_size_t, "inject_size size iov_limit rma_iov_limit"),
        (c_uint32, "tclass"),
    )


class fi_rx_attr(Structure):
    _fields_ = _fields(
        (c_uint64, "caps mode op_flags msg_order comp_order"),
        (c_size_t, "total_buffered_recv size iov_limit"),
    )


class fi_ep_attr(Structure):
    _fields_ = _fields(
        (c_int, "type"),
        (c_uint32, "protocol protocol_version"),
        (c_size_t, "max_msg_size msg_prefix_size"),
        (c_size_t, "max_order_raw_size max_order_war_size max_order_waw_size"),
        (c_uint64, "mem_tag_format"),
        (c_size_t, "tx_ctx_cnt rx_ctx_cnt auth_key_size"),
        (pointer, "auth_key"),
    )


class fi_domain_attr(Structure):
    """Only its start: the library allocates it, and it grows from version to version."""

    _fields_ = _fields(
        (pointer, "domain"),
        (c_char_p, "name"),
        (c_int, "threading control_progress data_progress resource_mgmt av_type mr_mode"),
        (c_size_t, "mr_key_size cq_data_size"),
    )


class fi_fabric_attr(Structure):
    _fields_ = _fields(
        (pointer, "fabric name prov_name"),
        (c_uint32, "prov_version api_version"),
    )


class fi_pci_attr(Structure):
    _fields_ = _fields(
        (ctypes.c_uint16, "domain_id"), (ctypes.c_uint8, "bus_id device_id function_id")
    )


class fi_bus_attr(Structure):
    _fields_ = _fields((c_int, "bus_type"), (fi_pci_attr, "attr"))


class fi_link_attr(Structure):
    _fields_ = _fields(
        (pointer, "address"), (c_size_t, "mtu speed"), (c_int, "state"), (pointer, "network_type")
    )


class fid_nic(Structure):
    _fields_ = _fields(
        (pointer * 3, "fid"),
        (pointer, "device_attr"),
        (POINTER(fi_bus_attr), "bus_attr"),
        (POINTER(fi_link_attr), "link_attr"),
        (pointer, "prov_attr"),
    )


class fi_info(Structure):
    _fields_ = _fields(
        (pointer, "next"),
        (c_uint64, "caps mode"),
        (c_uint32, "addr_format"),
        (c_size_t, "src_addrlen dest_addrlen"),
        (pointer, "src_addr dest_addr handle"),
        (POINTER(fi_tx_attr), "tx_attr"),
        (POINTER(fi_rx_attr), "rx_attr"),
        (POINTER(fi_ep_attr), "ep_attr"),
        (POINTER(fi_domain_attr), "domain_attr"),
        (POINTER(fi_fabric_attr), "fabric_attr"),
        (POINTER(fid_nic), "nic"),
    )


class fi_av_attr(Structure):
    _fields_ = _fields(
        (c_int, "type rx_ctx_bits"),
        (c_size_t, "count ep_per_node"),
        (pointer, "name map_addr"),
        (c_uint64, "flags"),
    )


class fi_cq_attr(Structure):
    _fields_ = _fields(
        (c_size_t, "size"),
        (c_uint64, "flags"),
        (c_int, "format wait_obj signaling_vector wait_cond"),
        (pointer, "wait_set"),
    )


class fi_cq_data_entry(Structure):
    _fields_ = _fields((c_uint64, "op_context flags len buf data"))


class fi_cq_err_entry(Structure):
    _fields_ = _fields(
        (c_uint64, "op_context flags len buf data tag olen"),
        (c_int, "err prov_errno"),
        (pointer, "err_data"),
        (c_size_t, "err_data_size"),
    )


ERROR_ENTRY_ROOM = 128
"""Later versions write a longer `fi_cq_err_entry`."""


class fi_context2(Structure):
    _fields_ = _fields((pointer * 8, "internal"))


class fid_mr(Structure):
    _fields_ = _fields((pointer * 3, "fid"), (pointer, "mem_desc"), (c_uint64, "key"))


class iovec(Structure):
    _fields_ = _fields((pointer, "iov_base"), (c_size_t, "iov_len"))


class fi_msg(Structure):
    _fields_ = _fields(
        (POINTER(iovec), "msg_iov"),
        (POINTER(pointer), "desc"),
        (c_uint64, "iov_count addr context data"),
    )


class fi_rma_iov(Structure):
    _fields_ = _fields((c_uint64, "addr len key"))


class fi_msg_rma(Structure):
    _fields_ = _fields(
        (POINTER(iovec), "msg_iov"),
        (POINTER(pointer), "desc"),
        (c_uint64, "iov_count addr"),
        (POINTER(fi_rma_iov), "rma_iov"),
        (c_uint64, "rma_iov_count context data"),
    )


# Most calls are inline functions that go through a table of the object they are called on.
TABLES = {
    "fi_ops": ("fid", "ops", 2),
    "fi_ops_fabric": ("fid_fabric", "ops", 3),
    "fi_ops_domain": ("fid_domain", "ops", 3),
    "fi_ops_mr": ("fid_domain", "mr", 4),
    "fi_ops_av": ("fid_av", "ops", 3),
    "fi_ops_cq": ("fid_cq", "ops", 3),
    "fi_ops_ep": ("fid_ep", "ops", 3),
    "fi_ops_cm": ("fid_ep", "cm", 4),
    "fi_ops_msg": ("fid_ep", "msg", 5),
    "fi_ops_rma": ("fid_ep", "rma", 6),
    "fi_ops_tagged": ("fid_ep", "tagged", 7),
    "fi_ops_atomic": ("fid_ep", "atomic", 8),
}
"""For each table: the struct that points to it, the field's name, and its index in words."""

CALLS = {
    "fi_close": ("fi_ops", "close", 1, "i:p"),
    "fi_bind": ("fi_ops", "bind", 2, "i:ppu"),
    "fi_control": ("fi_ops", "control", 3, "i:pip"),
    "fi_domain": ("fi_ops_fabric", "domain", 1, "i:pppp"),
    "fi_trywait": ("fi_ops_fabric", "trywait", 5, "i:ppi"),
    "fi_av_open": ("fi_ops_domain", "av_open", 1, "i:pppp"),
    "fi_cq_open": ("fi_ops_domain", "cq_open", 2, "i:pppp"),
    "fi_endpoint": ("fi_ops_domain", "endpoint", 3, "i:pppp"),
    "fi_mr_reg": ("fi_ops_mr", "reg", 1, "i:ppuuuuupp"),
    "fi_av_insert": ("fi_ops_av", "insert", 1, "i:ppupup"),
    "fi_av_remove": ("fi_ops_av", "remove", 4, "i:ppuu"),
    "fi_cq_read": ("fi_ops_cq", "read", 1, "s:ppu"),
    "fi_cq_readerr": ("fi_ops_cq", "readerr", 3, "s:ppu"),
    "fi_cq_strerror": ("fi_ops_cq", "strerror", 7, "p:pippu"),
    "fi_cancel": ("fi_ops_ep", "cancel", 1, "s:pp"),
    "fi_setopt": ("fi_ops_ep", "setopt", 3, "i:piipu"),
    "fi_getname": ("fi_ops_cm", "getname", 2, "i:ppp"),
    "fi_recv": ("fi_ops_msg", "recv", 1, "s:ppupup"),
    "fi_recvmsg": ("fi_ops_msg", "recvmsg", 3, "s:ppu"),
    "fi_send": ("fi_ops_msg", "send", 4, "s:ppupup"),
    "fi_inject": ("fi_ops_msg", "inject", 7, "s:ppuu"),
    "fi_senddata": ("fi_ops_msg", "senddata", 8, "s:ppupuup"),
    "fi_injectdata": ("fi_ops_msg", "injectdata", 9, "s:ppuuu"),
    "fi_read": ("fi_ops_rma", "read", 1, "s:ppupuuup"),
    "fi_writemsg": ("fi_ops_rma", "writemsg", 6, "s:ppu"),
    "fi_trecv": ("fi_ops_tagged", "recv", 1, "s:ppupuuup"),
    "fi_tsend": ("fi_ops_tagged", "send", 4, "s:ppupuup"),
    "fi_fetch_atomic": ("fi_ops_atomic", "readwrite", 5, "s:ppupppuuuiip"),
    "fi_compare_atomic": ("fi_ops_atomic", "compwrite", 8, "s:ppupppppuuuiip"),
    "fi_fetch_atomicvalid": ("fi_ops_atomic", "readwritevalid", 12, "i:piip"),
    "fi_compare_atomicvalid": ("fi_ops_atomic", "compwritevalid", 13, "i:piip"),
}
"""For each call: its table, its field's name and index there, and ``result:arguments``."""

DIRECT = frozenset(
    {"fi_cq_read", "fi_inject", "fi_injectdata", "fi_send", "fi_senddata", "fi_recv"}
    | {"fi_read", "fi_tsend", "fi_trecv", "fi_mr_reg", "fi_close"}
)
"""The calls made for each message. They take only ints, which spares ctypes' conversions."""

TYPES: dict[str, Any] = {"i": c_int, "s": c_ssize_t, "u": c_uint64, "p": pointer}
WORD = ctypes.sizeof(pointer)


def function(fid: int, name: str) -> Any:
    """The function ``name`` of the libfabric object at ``fid``, which is also its first argument.

    The call keeps the GIL, because none of these functions blocks.
    """
    table, _, slot, _ = CALLS[name]
    functions = c_size_t.from_address(fid + WORD * TABLES[table][2]).value
    return _callable(c_size_t.from_address(functions + WORD * slot).value, name)


@functools.cache  # a prototype is a new class, and each large message closes a region
def _callable(entry: int, name: str) -> Any:
    result, arguments = CALLS[name][3].split(":")
    if name in DIRECT:
        return word_function(entry, len(arguments), result == "i")
    return ctypes.PYFUNCTYPE(TYPES[result], *[TYPES[letter] for letter in arguments])(entry)
