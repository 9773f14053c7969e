"""Scenes in which the loaded model replies, live: to one user beside the machine, or to many."""

from PySide6.QtWidgets import QFrame, QSizePolicy

from numadeck.protocol import commands, events
from numadeck.protocol.events import Event
from numadeck.protocol.figures import plain_number
from numadeck_gui.demo.scene import LIVE, FlowingText, Scene, sized
from numadeck_gui.formatting import counted, joined, rate
from numadeck_gui.link.loading_first import LoadingFirst
from numadeck_gui.link.session import Session
from numadeck_gui.link.watch import ActivityWatch
from numadeck_gui.model.prompts import PROMPTS
from numadeck_gui.views.live_view import LiveView
from numadeck_gui.widgets.layout import STRETCH, clear, column, frame, grid, row
from numadeck_gui.widgets.text import Label


class Voice(QFrame):
    def __init__(self, prompt: str) -> None:
        super().__init__()
        self.setObjectName("card")
        self.setSizePolicy(QSizePolicy.Policy.Ignored, QSizePolicy.Policy.Ignored)
        self.prompt, self.status = Label(prompt, tone="accent", wrap=True), Label(tone="muted")
        self.text, self.tokens = FlowingText(f"Reply to: {prompt}"), 0
        words = row(self.prompt, margins=(11, 0, 0, 0))
        status = row(self.status, margins=(11, 0, 0, 0))
        self.setLayout(column(words, (self.text, 1), status, spacing=2, margins=(6, 12, 8, 10)))

    def set_zoom(self, zoom: float) -> None:
        self.prompt.setFont(sized("strong", 14 * zoom))
        self.text.setFont(sized("reading", 15 * zoom))
        self.status.setFont(sized("body", 12 * zoom))


class _Talking(Scene):
    about = ""
    tokens = 96

    def __init__(self, session: Session) -> None:
        super().__init__(session)
        self.voices: list[Voice] = []
        self.figure, self.unit = Label("–", tone="accent"), Label(tone="muted", wrap=True)
        self._zoom, self._rounds = 1.0, 0
        self._loading = LoadingFirst(session, self._ask, self.finish)
        self.caption = self.about
        session.requests.noticed.connect(self._note_speed)

    def play(self) -> None:
        self.is_playing = True
        self.say("Loading the model…")
        self._loading.start()

    def stop(self) -> None:
        super().stop()
        self._loading.is_waiting = False
        self.finish()

    def set_zoom(self, zoom: float) -> None:
        self._zoom = zoom
        self.figure.setFont(sized("figure", 60 * zoom))
        self.unit.setFont(sized("body", 17 * zoom))

    def seat(self) -> tuple[str, ...]:
        """Make `voices` anew, and give their prompts."""
        raise NotImplementedError

    def show_speed(self, sample: events.Sample) -> None:
        raise NotImplementedError

    def _ask(self) -> None:
        command = commands.AskTogether(self.seat(), self.tokens)
        self._rounds += 1
        self.set_zoom(self._zoom)
        self.session.mark("run")
        self.send(command, "Replying", self._follow, lambda _: self.finish())
        self.say(self.about, LIVE)

    def _follow(self, event: Event) -> None:
        if not isinstance(event, events.Voices):
            return
        for at, text in event.texts.items():
            voice, stats = self.voices[at], event.ended.get(at)
            voice.tokens += event.tokens[at]
            voice.text.extend(text + "…" * bool(stats and stats.finish_reason == "length"))
            voice.status.setText(
                joined(counted(voice.tokens, "token"), rate(stats.decode_tps if stats else 0))
            )

    def _note_speed(self, event: Event) -> None:
        if self._number is not None and isinstance(event, events.Sample) and event.decode_tps:
            self.show_speed(event)


class AtWork(_Talking):
    name = "Machine"
    about = "Every core's working and waiting, and each node's reads, measured as the text appears."
    tokens = 160

    def __init__(self, session: Session, watch: ActivityWatch) -> None:
        super().__init__(session)
        self.live, self._seat = LiveView(session, watch), column()
        self.unit.setText("tok/s")
        figures = row(self.figure, (column(STRETCH, self.unit, 12), 1), spacing=10)
        machine = frame(column(self.live, margins=(14, 14, 14, 12)), "card")
        self.setLayout(row((column(figures, (self._seat, 1)), 1), (machine, 2), spacing=14))
        self.seat()

    def seat(self) -> tuple[str, ...]:
        clear(self._seat)
        prompt = PROMPTS[self._rounds % len(PROMPTS)]
        self.voices = [Voice(prompt)]
        self._seat.addWidget(self.voices[0])
        return (prompt,)

    def set_zoom(self, zoom: float) -> None:
        super().set_zoom(zoom)
        self.voices[0].set_zoom(1.2 * zoom)
        self.live.set_zoom(1.3 * zoom)

    def show_speed(self, sample: events.Sample) -> None:
        self.figure.setText(plain_number(sample.decode_tps or 0))


class Crowd(_Talking):
    name = "Many users"
    about = "The replies run together, so each reading of the weights serves them all."

    def __init__(self, session: Session) -> None:
        super().__init__(session)
        self._seats = column()
        figures = row(self.figure, (column(STRETCH, self.unit, 12), 1), spacing=10)
        self.setLayout(column(figures, (self._seats, 1)))
        self.seat()

    def seat(self) -> tuple[str, ...]:
        clear(self._seats)
        prompts, self._most = PROMPTS[: self.session.state.settings.parallel], 0
        self.voices = list(map(Voice, prompts))
        seats = grid(self.voices, -(-len(prompts) // (1 + (len(prompts) > 3))))
        seats.setContentsMargins(0, 0, 0, 0)
        seats.setSpacing(12)
        self._seats.addWidget(frame(seats))
        return prompts

    def set_zoom(self, zoom: float) -> None:
        super().set_zoom(zoom)
        for voice in self.voices:
            voice.set_zoom(zoom)

    def show_speed(self, sample: events.Sample) -> None:
        """As replies end, the figure stays with the fullest steps."""
        total, users = sample.decode_tps or 0, round(sample.replies)
        if users >= self._most:
            self._most = users
            self.figure.setText(plain_number(total))
            each = plain_number(total / sample.replies)
            self.unit.setText(f"tok/s for {counted(users, 'user')} together, or {each} for each")
