"""What the messages and responses APIs share: a reply is a list of blocks, which stream one after another."""

from __future__ import annotations

from abc import abstractmethod
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field

from shoal.llm.chat.reply import Reasoning, Text, ToolArguments, ToolCall
from shoal.llm.completion import Completion, Delta
from shoal.serve.answer import Answer
from shoal.serve.bodies import Json


@dataclass
class Block:
    """A run of text or of reasoning, or one tool call."""

    index: int
    first: Text | Reasoning | ToolCall
    """The part that began the block, whose type is the block's kind."""
    pieces: list[str] = field(default_factory=list)

    @property
    def text(self) -> str:
        """The text or reasoning so far, or a call's arguments."""
        return "".join(self.pieces)


class BlocksAnswer(Answer):
    def __init__(self, completion: Completion, *, is_stream: bool) -> None:
        super().__init__([completion], is_stream=is_stream)
        self.completion, self.blocks = completion, list[Block]()

    @abstractmethod
    def block_started(self, block: Block) -> Iterator[bytes]: ...

    @abstractmethod
    def block_grew(self, block: Block, text: str) -> Iterator[bytes]: ...

    @abstractmethod
    def block_ended(self, block: Block, *, is_last: bool) -> Iterator[bytes]: ...

    @abstractmethod
    def result(self) -> Json:
        """The whole response, once every block has ended."""

    def whole(self, deltas: Sequence[list[Delta]]) -> Json:
        for _ in self.events(0, deltas[0]):
            pass
        return self.result()

    def events(self, index: int, deltas: list[Delta]) -> Iterator[bytes]:
        for delta in deltas:
            yield from self.delta_events(delta)
        if self.completion.usage.finish:
            if not self.blocks:  # clients expect a block even of an empty reply
                yield from self._start(Text(""))
            yield from self.block_ended(self.blocks[-1], is_last=True)

    def delta_events(self, delta: Delta) -> Iterator[bytes]:
        for part in delta.parts:
            kind = type(self.blocks[-1].first) if self.blocks else None
            if isinstance(part, ToolCall) or not (isinstance(part, ToolArguments) or type(part) is kind):
                yield from self._start(part)
            if not isinstance(part, ToolCall):
                self.blocks[-1].pieces.append(part.text)
                yield from self.block_grew(self.blocks[-1], part.text)

    def _start(self, first: Text | Reasoning | ToolCall) -> Iterator[bytes]:
        if self.blocks:
            yield from self.block_ended(self.blocks[-1], is_last=False)
        self.blocks.append(Block(len(self.blocks), first))
        yield from self.block_started(self.blocks[-1])
