"""This module binds, through ctypes, the part of PMIx's tool interface that launching needs.

Any of these calls can hang, so only a child process makes them.
"""

from __future__ import annotations

import ctypes
from collections.abc import Callable, Mapping, Sequence
from ctypes import POINTER, Structure, byref, c_char, c_char_p, c_int, c_size_t, c_uint16, c_uint32, c_void_p
from typing import NamedTuple

JOB_END, LOST_CONNECTION = -145, -61
_ACTION_COMPLETE = -334
_BOOL, _STRING, _INT, _STATUS, _PROC = 1, 3, 6, 20, 22

Attributes = Mapping[str, bool | str]
Details = dict[str, int | str]


class PmixError(Exception):
    pass


class App(NamedTuple):
    """Ranks that run one command on one host."""

    argv: Sequence[bytes]
    env: Sequence[bytes]
    cwd: bytes
    host: str
    ranks: int


class _Proc(Structure):
    _fields_ = (("namespace", c_char * 256), ("rank", c_uint32))


class _Data(ctypes.Union):
    _fields_ = (("string", c_char_p), ("integer", c_int), ("proc", POINTER(_Proc)), ("room", c_char * 24))


class _Info(Structure):
    _fields_ = (
        ("key", c_char * 512),
        ("flags", c_uint32),
        ("_", c_uint32),
        ("type", c_uint16),
        ("data", _Data),
    )


class _Array(Structure):
    _fields_ = (("type", c_uint16), ("size", c_size_t), ("items", POINTER(_Info)))


class _App(Structure):
    _fields_ = (
        ("cmd", c_char_p),
        ("argv", POINTER(c_char_p)),
        ("env", POINTER(c_char_p)),
        ("cwd", c_char_p),
        ("maxprocs", c_int),
        ("info", POINTER(_Info)),
        ("ninfo", c_size_t),
    )


class _Query(Structure):
    _fields_ = (("keys", POINTER(c_char_p)), ("qualifiers", POINTER(_Info)), ("nqual", c_size_t))


_Done = ctypes.CFUNCTYPE(None, c_int, c_void_p, c_size_t, c_void_p, c_void_p, c_void_p)
_Handler = ctypes.CFUNCTYPE(
    None, c_size_t, c_int, c_void_p, POINTER(_Info), c_size_t, c_void_p, c_size_t, _Done, c_void_p
)


def _strings(words: Sequence[bytes]) -> ctypes.Array[c_char_p]:
    return (c_char_p * (len(words) + 1))(*words, None)


def _details(items: ctypes._Pointer[_Info], count: int) -> Details:
    details: Details = {}
    for info in (items[at] for at in range(count)):
        if info.type == _STRING:
            details[info.key.decode()] = (info.data.string or b"").decode(errors="replace")
        elif info.type in (_INT, _STATUS):
            details[info.key.decode()] = info.data.integer
        elif info.type == _PROC:
            details[info.key.decode()] = info.data.proc.contents.namespace.decode()
    return details


class Tool:
    """A connection to a DVM. `on_event` is called on a thread of the library's."""

    def __init__(self, library: str, uri: str, on_event: Callable[[int, Details], None]) -> None:
        self._lib = ctypes.CDLL(library, ctypes.RTLD_GLOBAL)
        self._lib.PMIx_Info_list_start.restype = c_void_p
        self._lib.PMIx_Error_string.restype = c_char_p
        self._on_event = on_event
        self._handler = _Handler(self._handle)
        infos = self._infos({"pmix.srvr.uri": uri})
        own = _Proc()
        self._check(self._lib.PMIx_tool_init(byref(own), infos.items, c_size_t(infos.size)))
        self._name = own.namespace.decode()
        for code in (JOB_END, LOST_CONNECTION):
            self._lib.PMIx_Register_event_handler(
                byref(c_int(code)), c_size_t(1), None, c_size_t(0), self._handler, None, None
            )

    def spawn(self, apps: Sequence[App], attributes: Attributes) -> str:
        """Start the ranks, numbered in the order of `apps`, and return their job's name."""
        job = self._infos(attributes)
        hosts = [self._infos({"pmix.host": f"{app.host}:{app.ranks}"}) for app in apps]
        array = (_App * len(apps))()
        for entry, app, host in zip(array, apps, hosts, strict=True):
            entry.cmd, entry.argv, entry.env = app.argv[0], _strings(app.argv), _strings(app.env)
            entry.cwd, entry.maxprocs, entry.info, entry.ninfo = app.cwd, app.ranks, host.items, host.size
        name = ctypes.create_string_buffer(256)
        try:
            self._check(self._lib.PMIx_Spawn(job.items, c_size_t(job.size), array, c_size_t(len(apps)), name))
        finally:
            for infos in (job, *hosts):
                self._lib.PMIx_Data_array_destruct(byref(infos))
        return name.value.decode()

    def jobs(self) -> list[str]:
        """List every job that the DVM runs, and any other tool."""
        query, results, count = _Query(_strings([b"pmix.qry.ns"])), POINTER(_Info)(), c_size_t()
        self._check(self._lib.PMIx_Query_info(byref(query), c_size_t(1), byref(results), byref(count)))
        names = str(_details(results, count.value).get("pmix.qry.ns", "")).split(",")
        self._lib.PMIx_Info_free(results, count)
        return [name for name in names if name not in ("", self._name)]

    def close(self) -> None:
        self._lib.PMIx_tool_finalize()

    def _check(self, status: int) -> None:
        if status:
            raise PmixError(self._lib.PMIx_Error_string(status).decode())

    def _infos(self, attributes: Attributes) -> _Array:
        chain, array = c_void_p(self._lib.PMIx_Info_list_start()), _Array()
        for key, value in attributes.items():
            if isinstance(value, bool):
                self._lib.PMIx_Info_list_add(chain, key.encode(), byref(ctypes.c_bool(value)), _BOOL)
            else:
                self._lib.PMIx_Info_list_add(chain, key.encode(), value.encode(), _STRING)
        self._lib.PMIx_Info_list_convert(chain, byref(array))
        self._lib.PMIx_Info_list_release(chain)
        return array

    def _handle(
        self,
        _id: int,
        code: int,
        _source: object,
        items: ctypes._Pointer[_Info],
        count: int,
        _results: object,
        _count: int,
        done: Callable[..., None],
        token: object,
    ) -> None:
        details = _details(items, count)
        if done:  # type: ignore[truthy-function]
            done(_ACTION_COMPLETE, None, 0, None, None, token)
        self._on_event(code, details)
