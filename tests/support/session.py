"""Calls an export as TensorFlow Serving does: with the C++ loader and `Session::Run`.

A call from Python checks each input's shape against the signature. A session checks none.
"""

import contextlib
import ctypes
import os
import weakref
from ctypes import c_char_p, c_int, c_int64, c_size_t, c_void_p

import numpy as np
import tensorflow as tf
from tensorflow.core.protobuf import meta_graph_pb2

_STRING_BYTES = 24  # of a TF_TString


class _Port(ctypes.Structure):
    """A TF_Output: one output of an op."""

    _fields_ = (("operation", c_void_p), ("index", c_int))


class _Buffer(ctypes.Structure):
    _fields_ = (("data", c_void_p), ("length", c_size_t), ("deallocator", c_void_p))


_LIBRARY = ctypes.CDLL(os.path.join(tf.sysconfig.get_lib(), "libtensorflow_cc.so.2"))
_P = c_void_p
# The result and the arguments of each function of the C API that is used here.
_PROTOTYPES = {
    "NewStatus": (_P,),
    "DeleteStatus": (None, _P),
    "GetCode": (c_int, _P),
    "Message": (c_char_p, _P),
    "NewBuffer": (ctypes.POINTER(_Buffer),),
    "DeleteBuffer": (None, _P),
    "NewGraph": (_P,),
    "DeleteGraph": (None, _P),
    "GraphOperationByName": (_P, _P, c_char_p),
    "NewSessionOptions": (_P,),
    "DeleteSessionOptions": (None, _P),
    "SetConfig": (None, _P, c_char_p, c_size_t, _P),
    "LoadSessionFromSavedModel": (_P, _P, _P, c_char_p, _P, c_int, _P, _P, _P),
    "SessionRun": (None, _P, _P, _P, _P, c_int, _P, _P, c_int, _P, c_int, _P, _P),
    "DeleteSession": (None, _P, _P),
    "AllocateTensor": (_P, c_int, _P, c_int, c_size_t),
    "DeleteTensor": (None, _P),
    "TensorType": (c_int, _P),
    "NumDims": (c_int, _P),
    "Dim": (c_int64, _P, c_int),
    "TensorData": (_P, _P),
    "StringInit": (None, _P),
    "StringCopy": (None, _P, c_char_p, c_size_t),
    "StringGetDataPointer": (_P, _P),
    "StringGetSize": (c_size_t, _P),
}


class _Api:
    def __init__(self):
        for name, (result, *arguments) in _PROTOTYPES.items():
            setattr(self, name, ctypes.CFUNCTYPE(result, *arguments)((f"TF_{name}", _LIBRARY)))


_api = _Api()


@contextlib.contextmanager
def _status():
    """Yields a status for one call, and raises it as the `tf.errors.OpError` of its code."""
    status = _api.NewStatus()
    try:
        yield status
        if code := _api.GetCode(status):
            kinds = tf.errors.OpError.__subclasses__()
            errors = (kind(None, None, _api.Message(status).decode()) for kind in kinds)
            raise next(error for error in errors if error.error_code == code)
    finally:
        _api.DeleteStatus(status)


def _to_tensor(value, dtype):
    array = np.asarray(value, dtype.as_numpy_dtype, order="C")
    size = array.size * _STRING_BYTES if dtype == tf.string else array.nbytes
    shape = (c_int64 * array.ndim)(*array.shape)
    tensor = _api.AllocateTensor(dtype.as_datatype_enum, shape, array.ndim, size)
    start = _api.TensorData(tensor)
    if dtype != tf.string:
        ctypes.memmove(start, array.ctypes.data, size)
        return tensor
    for place, text in enumerate(map(tf.compat.as_bytes, array.flat)):
        _api.StringInit(start + place * _STRING_BYTES)
        _api.StringCopy(start + place * _STRING_BYTES, text, len(text))
    return tensor


def _to_array(tensor):
    dtype, start = tf.as_dtype(_api.TensorType(tensor)), _api.TensorData(tensor)
    shape = [_api.Dim(tensor, axis) for axis in range(_api.NumDims(tensor))]
    array = np.empty(shape, dtype.as_numpy_dtype)
    if dtype != tf.string:
        ctypes.memmove(array.ctypes.data, start, array.nbytes)
        return array
    for place in range(array.size):
        text = start + place * _STRING_BYTES
        content = _api.StringGetDataPointer(text), _api.StringGetSize(text)
        array.flat[place] = ctypes.string_at(*content)
    return array


def _close(session, graph):
    with _status() as status:
        _api.DeleteSession(session, status)
    _api.DeleteGraph(graph)


class Session:
    """A loaded export, on the CPU. Several threads may call `run` at once.

    Attributes:
        signatures: Each signature's `SignatureDef`, by name.
    """

    def __init__(self, folder):
        config = tf.compat.v1.ConfigProto(device_count={"GPU": 0}).SerializeToString()
        options, described, self._graph = (
            _api.NewSessionOptions(),
            _api.NewBuffer(),
            _api.NewGraph(),
        )
        path, tags = os.fsencode(folder), (c_char_p * 1)(b"serve")
        try:
            with _status() as status:
                _api.SetConfig(options, config, len(config), status)
            with _status() as status:
                self._session = _api.LoadSessionFromSavedModel(
                    options, None, path, tags, 1, self._graph, described, status
                )
            content = ctypes.string_at(described.contents.data, described.contents.length)
        finally:
            _api.DeleteBuffer(described)
            _api.DeleteSessionOptions(options)
        self.signatures = dict(meta_graph_pb2.MetaGraphDef.FromString(content).signature_def)
        weakref.finalize(self, _close, self._session, self._graph).atexit = False

    def _ports(self, infos):
        ports = (_Port * len(infos))()
        for port, info in zip(ports, infos.values(), strict=True):
            assert info.name, f"A server can neither feed nor fetch the composite tensor {info}."
            operation, index = info.name.rsplit(":", 1)
            port.operation = _api.GraphOperationByName(self._graph, operation.encode())
            port.index = int(index)
        return ports

    def run(self, signature, arrays):
        """Takes and returns arrays by name. Each input is converted to its dtype, as JSON's are.

        Other names than the signature's raise TypeError: a server refuses them before its session.
        """
        described = self.signatures[signature]
        inputs, outputs = dict(described.inputs), dict(described.outputs)
        if different := inputs.keys() ^ set(arrays):
            raise TypeError(f"'{signature}' and the request differ in {sorted(different)}.")
        tensors = [_to_tensor(arrays[name], tf.as_dtype(i.dtype)) for name, i in inputs.items()]
        fed, fetched = (_P * len(inputs))(*tensors), (_P * len(outputs))()
        feeds = self._ports(inputs), fed, len(inputs)
        fetches = self._ports(outputs), fetched, len(outputs)
        try:
            with _status() as status:
                _api.SessionRun(self._session, None, *feeds, *fetches, None, 0, None, status)
            return dict(zip(outputs, map(_to_array, fetched), strict=True))
        finally:
            for tensor in (*fed, *fetched):
                _api.DeleteTensor(tensor)
