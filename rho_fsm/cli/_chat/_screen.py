"""The chat's terminal. Finished lines scroll up, above a live area that holds the input line."""

import functools
from collections.abc import Callable, Iterable
from typing import NamedTuple

from prompt_toolkit import Application, PromptSession
from prompt_toolkit.buffer import Buffer
from prompt_toolkit.document import Document
from prompt_toolkit.filters import Condition, has_focus
from prompt_toolkit.formatted_text import (
    ANSI,
    AnyFormattedText,
    StyleAndTextTuples,
    to_formatted_text,
)
from prompt_toolkit.history import InMemoryHistory
from prompt_toolkit.key_binding import KeyBindings, KeyPressEvent
from prompt_toolkit.patch_stdout import patch_stdout
from prompt_toolkit.renderer import print_formatted_text
from prompt_toolkit.styles import Style

from rho_fsm.cli._chat._layout import rendered
from rho_fsm.cli._chat._markdown import Blocks
from rho_fsm.cli._output import Note
from rho_fsm.cli._terminal import safe

DIM = "brightblack"
_FRAME_SECONDS = 0.05


class Controls(NamedTuple):
    """The callbacks through which the screen queries the conversation and passes on keys."""

    status: Callable[[], str]
    prompt: Callable[[], str]
    enter: Callable[[str], None]
    interrupt: Callable[[], None]
    leave: Callable[[], None]


class Screen:
    """Prints finished lines at any time, and shows the live area from `run` until `close`.

    The live area holds the reply's unfinished block, a status line and the input line.
    """

    def __init__(self, controls: Controls, history: Iterable[str]) -> None:
        self._controls, self._reply = controls, Blocks()
        # The layout asks for the prompt about ten times in each frame.
        of_frame = functools.lru_cache(maxsize=1)(lambda frame: self._live_part())
        self._session: PromptSession[None] = PromptSession(
            lambda: of_frame(self._app.render_counter),
            history=InMemoryHistory(list(map(safe, history))),
            key_bindings=self._keys(),
            erase_when_done=True,
        )
        self._app: Application[None] = self._session.app
        self._app.min_redraw_interval = _FRAME_SECONDS
        # The chat does not need the cursor's position, so do not warn if it is unavailable.
        self._app.renderer.cpr_not_supported_callback = None

    async def run(self, draft: str = "") -> None:
        with patch_stdout():  # What a tool prints goes above the live area.
            await self._session.prompt_async(default=draft, set_exception_handler=False)

    def close(self) -> None:
        if self._app.is_running and not self._app.is_done:
            self._app.exit()

    @property
    def draft(self) -> str:
        """The text in the input line."""
        return self._buffer.text

    @draft.setter
    def draft(self, text: str) -> None:
        self._buffer.reset(Document(text))

    def remember(self, message: str) -> None:
        self._session.history.append_string(message)
        self._buffer.reset(self._buffer.document)  # A reset makes the buffer reload the history.

    def stream(self, delta: str) -> None:
        self.markdown(self._reply.add(delta))
        self.refresh()

    def end_reply(self) -> None:
        self.markdown(self._reply.take())

    def markdown(self, text: str) -> None:
        if text.strip():
            self._print(ANSI(rendered(text, self._width) + "\n\n"))

    def note(self, *notes: Note) -> None:
        self._print([(f"ansi{c}" if c else "", safe(text) + "\n") for text, c in notes])

    def refresh(self) -> None:
        self._app.invalidate()

    @property
    def _buffer(self) -> Buffer:
        return self._session.default_buffer

    @property
    def _width(self) -> int:
        return max(self._app.output.get_size().columns - 1, 20)

    def _print(self, text: AnyFormattedText) -> None:
        """Print at once and stay in raw mode, so that lines keep their order and no key is lost."""
        app = self._app
        if app.is_running:
            app.renderer.erase()
        print_formatted_text(app.output, text, Style([]), color_depth=app.color_depth)
        self.refresh()

    def _live_part(self) -> StyleAndTextTuples:
        room = max(self._app.output.get_size().rows // 2, 1)
        lines = self._reply.preview(self._width).splitlines(keepends=True)[-room:]
        return [
            *to_formatted_text(ANSI("".join(lines).expandtabs() + "\n" if lines else "")),
            (f"ansi{DIM}", safe(self._controls.status()) + "\n"),
            ("bold", self._controls.prompt()),
        ]

    def _keys(self) -> KeyBindings:
        keys, controls, typing = KeyBindings(), self._controls, has_focus("DEFAULT_BUFFER")

        def enter(_: KeyPressEvent) -> None:
            text, self.draft = self.draft, ""
            controls.enter(text)

        keys.add("enter", filter=typing)(enter)
        keys.add("escape", "enter", filter=typing)(lambda _: self._buffer.insert_text("\n"))
        keys.add("c-c", filter=typing)(lambda _: controls.interrupt())
        keys.add("<sigint>")(lambda _: controls.interrupt())
        keys.add("c-d", filter=typing & Condition(lambda: not self.draft))(
            lambda _: controls.leave()
        )
        return keys
