"""Notices, such as a mesh's, never land in the middle of a reply."""

import contextlib
import io
import threading

import pytest

from shoal import ShoalError, progress
from shoal.cli.generation_output import print_reply, print_stream
from shoal.llm.chat.reply import Text
from shoal.terminal import log


@pytest.mark.parametrize("fails", [False, True])
@pytest.mark.parametrize(("show", "part"), [(print_stream, str), (print_reply, Text)])
def test_notices_and_progress_bars_wait_for_the_end_of_a_reply(show, part, fails):
    def bar(label, *_):
        log(label)
        return contextlib.nullcontext()

    def reply():
        log("Before")
        yield part("Fish ")
        log("Planning again")
        (other := threading.Thread(target=log, args=["A tab has left"])).start()
        other.join()
        with progress.task("Sending weights", 1):
            yield part("swim.")
        if fails:
            raise ShoalError("no nodes")

    with contextlib.redirect_stdout(io.StringIO()) as screen, contextlib.redirect_stderr(screen):
        with progress.use_display(bar):
            with contextlib.suppress(ShoalError):
                show(reply())
            progress.task("After", 1)
    assert screen.getvalue() == "Before\nFish swim.\nPlanning again\nA tab has left\nAfter\n"
