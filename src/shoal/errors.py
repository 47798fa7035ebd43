"""The one exception that users need to catch, and where in their code it arose."""

import functools
import inspect
import os
import sys
import traceback
from collections.abc import Callable
from types import FrameType
from typing import Any, TypeVar, cast

_PACKAGE = os.path.dirname(__file__) + os.sep
Function = TypeVar("Function", bound=Callable[..., Any])


class ShoalError(Exception):
    """Something that the caller can put right: the message names the cause."""


class ArgumentError(ShoalError, TypeError):
    """A function was given arguments that it does not take."""


def checks_arguments(function: Function, name: str | None = None) -> Function:
    """`function`, but a call that does not fit it raises an `ArgumentError` with its name and signature.

    A TypeError from the user's own code, such as a function being traced, passes through unchanged.
    """

    @functools.wraps(function)
    def checked(*arguments: Any, **options: Any) -> Any:
        try:
            return function(*arguments, **options)
        except TypeError as error:
            files = (frame.f_code.co_filename for frame, _ in traceback.walk_tb(error.__traceback__))
            if isinstance(error, ShoalError) or not all(file.startswith(_PACKAGE) for file in files):
                raise
            called = name or getattr(function, "__name__", type(function).__name__)
            problem = str(error).removeprefix(f"{getattr(function, '__qualname__', called)}() ")
            usage = f"{called}{_parameters(function)}"
            raise ArgumentError(f"{called}: {problem}. The signature is {usage} ({user_line()})") from error

    return cast(Function, checked)


def _parameters(function: Callable[..., Any]) -> str:
    """The signature, without its annotations."""
    try:
        parameters = inspect.signature(function).parameters.values()
    except ValueError:  # some built-in functions have none
        return "(...)"
    return str(inspect.Signature([each.replace(annotation=each.empty) for each in parameters]))


def user_line() -> str:
    """The innermost caller outside Shoal, as `model.py:12`."""
    frame: FrameType | None = sys._getframe(1)
    while frame is not None and frame.f_code.co_filename.startswith(_PACKAGE):
        frame = frame.f_back
    return "" if frame is None else f"{os.path.basename(frame.f_code.co_filename)}:{frame.f_lineno}"
