"""A PyQt5 wrapper that enforces the restrictions of PythonQt, the binding that Slicer provides as `qt`.

Properties hide methods of the same name, attributes cannot be added, calls take no keyword arguments, lists are
returned as tuples, and a slot receives only as many arguments as it declares. An exception in a slot is passed to
`sys.excepthook`.
"""

import inspect
import sys
from types import FunctionType, MethodType, ModuleType

from PyQt5 import QtCore, QtGui, QtNetwork, QtWidgets, sip

_PYQT_ONLY_NAMES = {"pyqtSignal", "pyqtSlot", "pyqtProperty", "exec", "print"}


def _wrap_value(value):
    if isinstance(value, list):
        return tuple(map(_wrap_value, value))
    return PythonQtProxy(value) if isinstance(value, sip.simplewrapper | sip.wrappertype) else value


def _unwrap_value(value):
    if isinstance(value, list | tuple):
        return [_unwrap_value(item) for item in value]
    return value._target if isinstance(value, PythonQtProxy) else value


def _call_function(function, *arguments, **keywords):
    if keywords:
        raise ValueError(f"PythonQt takes no keyword arguments: {keywords}")
    return _wrap_value(function(*map(_unwrap_value, arguments)))


class _SignalProxy:
    def __init__(self, signal):
        self._signal = signal

    def connect(self, slot):
        is_python_function = isinstance(slot, FunctionType | MethodType)
        parameters = inspect.signature(slot).parameters.values() if is_python_function else ()
        accepts_all_arguments = not is_python_function or any(
            parameter.kind is parameter.VAR_POSITIONAL for parameter in parameters
        )

        def invoke_slot(*arguments):
            try:
                slot(*map(_wrap_value, arguments if accepts_all_arguments else arguments[: len(parameters)]))
            except Exception:
                sys.excepthook(*sys.exc_info())

        self._signal.connect(invoke_slot)
        return True


class PythonQtProxy:
    def __init__(self, target):
        object.__setattr__(self, "_target", target)

    def _has_property(self, name):
        return isinstance(self._target, QtCore.QObject) and self._target.metaObject().indexOfProperty(name) >= 0

    def __getattr__(self, name):
        if name in _PYQT_ONLY_NAMES:
            raise AttributeError(name)
        if self._has_property(name):
            return _wrap_value(self._target.property(name))
        member = getattr(self._target, name)
        if isinstance(member, QtCore.pyqtBoundSignal):
            return _SignalProxy(member)
        if inspect.isbuiltin(member):
            return lambda *arguments, **keywords: _call_function(member, *arguments, **keywords)
        return _wrap_value(member)

    def __setattr__(self, name, value):
        if not (self._has_property(name) and self._target.setProperty(name, _unwrap_value(value))):
            raise AttributeError(f"'{name}' is not a writable property, and PythonQt allows no new attributes")

    def __call__(self, *arguments, **keywords):
        if not isinstance(self._target, type):
            raise TypeError(f"{type(self._target).__name__} is a property value in PythonQt, and cannot be called")
        return _call_function(self._target, *arguments, **keywords)

    def __eq__(self, other):
        return self._target == _unwrap_value(other)

    def __hash__(self):
        return hash(self._target)


def create_qt_module():
    module = ModuleType("qt")
    for pyqt_module in (QtCore, QtGui, QtNetwork, QtWidgets):
        vars(module).update(
            {name: PythonQtProxy(value) for name, value in vars(pyqt_module).items() if name.startswith("Q")}
        )
    return module
