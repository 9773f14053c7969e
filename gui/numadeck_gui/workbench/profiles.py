"""The Profile menu, and the dialog that saves, opens and deletes profiles."""

from collections.abc import Callable
from functools import cached_property, partial

from PySide6.QtWidgets import QFileDialog, QLineEdit, QMenu, QWidget

from numadeck.protocol.runs import describe_machine
from numadeck.records import profiles
from numadeck.records.profiles import Profile, ProfileEntry
from numadeck.settings import Settings
from numadeck_gui.formatting import joined, short_name
from numadeck_gui.link.session import Session
from numadeck_gui.model.state import State
from numadeck_gui.widgets.controls import Button, set_available
from numadeck_gui.widgets.dialog import Dialog, ask_for_path
from numadeck_gui.widgets.layout import STRETCH, EmptyState, column, row, stack
from numadeck_gui.widgets.notice import Notice
from numadeck_gui.widgets.text import Label
from numadeck_gui.workbench.disk import Disk
from numadeck_gui.workbench.keyed_table import KeyedTable

_MOST_IN_MENU = 12


class ProfileMenu(QMenu):
    def __init__(self, parent: QWidget, session: Session, disk: Disk) -> None:
        super().__init__(parent)
        self._session, self._disk, self._owner = session, disk, parent
        self._fill([])
        self.aboutToShow.connect(
            lambda: disk.run(profiles.list_profiles, self._fill, session.report_error)
        )

    @cached_property
    def dialog(self) -> "ProfilesDialog":
        return ProfilesDialog(self._owner, self._session, self._disk, self.open_profile)

    def open_profile(self, path: str) -> None:
        self._disk.run(partial(profiles.load_profile, path), self._use, self._session.report_error)

    def _use(self, profile: Profile) -> None:
        settings, notes = _adapt(profile, self._session.state)
        self._session.use_settings(settings)
        self._session.log(f"Opened the profile {profile.name}. Press Load to use it")
        if notes:
            self._session.warn("\n".join(notes))

    def _fill(self, entries: list[ProfileEntry]) -> None:
        self.clear()
        self.addAction("Save these settings…\tCtrl+S", lambda: self.dialog.ask_for_name())
        self.addAction("Open or delete…\tCtrl+P", lambda: self.dialog.browse())
        self.addAction("Open a file…", self._ask_for_file)
        if entries:
            self.addSeparator()
        for entry in entries[:_MOST_IN_MENU]:
            about = short_name(entry.profile.settings.model) if entry.profile else "cannot be used"
            parts = (" ".join(part.split())[:48].replace("&", "&&") for part in (entry.name, about))
            self.addAction("\t".join(parts), partial(self.open_profile, entry.path))

    def _ask_for_file(self) -> None:
        mode = QFileDialog.FileMode.ExistingFile
        ask_for_path(self._owner, "Open a profile", mode, self.open_profile)


class ProfilesDialog(Dialog):
    def __init__(
        self, parent: QWidget, session: Session, disk: Disk, open_profile: Callable[[str], None]
    ) -> None:
        super().__init__(
            parent, "Profiles", "Named settings. The command line takes them too: --profile NAME"
        )
        self._session, self._disk, self._open_profile = session, disk, open_profile
        self.entries: dict[str, ProfileEntry] = {}
        self._table_awaits_focus = False  # It is hidden until the profiles have been read.
        self.name = QLineEdit(placeholderText="A name for the present settings")
        self.name.setAccessibleName("Profile name")
        self.save = Button("Save", self._ask_to_save, kind="primary")
        self.name.returnPressed.connect(self.save.click)
        self.name.textChanged.connect(self._show_choice)
        self.notice, self.table = Notice(), KeyedTable("Profiles")
        self.about = Label(tone="muted", wrap=True)
        self.delete, self.use = Button("Delete…", self._ask_to_delete), Button("Open", self._open)
        self.table.picked.connect(self._show_choice)
        self.table.activated.connect(self.use.click)
        self._pages = stack(
            EmptyState("No profiles yet", "Type a name above, and press Save."), self.table
        )
        body = column(row((self.name, 1), self.save), self.notice, (self._pages, 1), self.about)
        self.arrange(body, self.delete, STRETCH, self.use)
        self.resize(760, 440)
        self._show_choice()

    def ask_for_name(self) -> None:
        self._table_awaits_focus = False
        self.present()
        self.name.setFocus()
        self.name.selectAll()

    def browse(self) -> None:
        self._table_awaits_focus = True
        self.present()

    def refresh(self) -> None:
        self.notice.hide()
        self._disk.run(profiles.list_profiles, self._show, self.notice.report_error)

    def _show(self, entries: list[ProfileEntry]) -> None:
        self.entries = {entry.name: entry for entry in entries}
        rows = {entry.name: (entry.name, *self._describe(entry.profile)) for entry in entries}
        self.table.show_keyed(("Name", "Model", "Format", "Saved on"), dict(rows))
        self.table.choose(self.table.chosen or list(rows)[:1])
        self._pages.setCurrentIndex(int(bool(entries)))
        if entries and self._table_awaits_focus:
            self.table.setFocus()
        self._table_awaits_focus = False
        self._show_choice()

    def _describe(self, profile: Profile | None) -> tuple[str, str, str]:
        if profile is None:
            return "Cannot be used", "–", "–"
        is_here = profile.machine and profile.machine == _machine(self._session.state)
        where = "This machine" if is_here else profile.machine or "–"
        return short_name(profile.settings.model), profile.settings.quant, where

    def _entry(self) -> ProfileEntry | None:
        return self.entries[self.table.chosen[0]] if self.table.chosen else None

    def _show_choice(self) -> None:
        entry = self._entry()
        set_available(self.save, "" if self.name.text().strip() else "Type a name first.")
        set_available(self.delete, "" if entry else "Nothing is selected.")
        set_available(self.use, entry.problem if entry else "Nothing is selected.")
        if entry and entry.profile:
            notes = _adapt(entry.profile, self._session.state)[1]
            spelt = profiles.spell_settings(entry.profile.settings)
            values = joined(*(f"{key} {value}" for key, value in spelt.items()))
            self.about.setText("\n".join(notes) or values)
            self.about.set_tone("warning" if notes else "muted")
        else:
            self.about.setText(entry.problem if entry else "")
            self.about.set_tone("bad")

    def _ask_to_save(self) -> None:
        name = self.name.text().strip()

        def decide(exists: bool) -> None:
            if exists:
                self._confirm(
                    f"There is already a profile called {name}.",
                    "Replace",
                    partial(self._save, name),
                )
            else:
                self._save(name)

        self._disk.run(
            lambda: profiles.profile_path(name).exists(), decide, self.notice.report_error
        )

    def _save(self, name: str) -> None:
        state = self._session.state
        save = partial(profiles.save_profile, name, state.settings, _machine(state))

        def done(path: object) -> None:
            self._session.log(f"Saved the profile {name} as {path}")
            self.accept()

        self._disk.run(save, done, self.notice.report_error)

    def _open(self) -> None:
        if entry := self._entry():
            self._open_profile(entry.path)
            self.accept()

    def _ask_to_delete(self) -> None:
        if entry := self._entry():
            delete = partial(profiles.delete_profile, entry.name)
            action = partial(
                self._disk.run, delete, lambda _: self.refresh(), self.notice.report_error
            )
            self._confirm(f"Delete the profile {entry.name}?", "Delete", action)

    def _confirm(self, question: str, verb: str, action: Callable[[], object]) -> None:
        self.notice.report(question, tone="warning", action=(verb, action))
        self.notice.action.setFocus()


def _machine(state: State) -> str:
    return describe_machine(state.topology) if state.topology else ""


def _adapt(profile: Profile, state: State) -> tuple[Settings, tuple[str, ...]]:
    """Without what the engine's machine cannot follow, and a sentence for each such setting."""
    if (machine := state.machine) is None:
        return profile.settings, (
            "The engine has not answered, so the profile was not checked against its machine.",
        )
    devices = [card.name for card in machine.devices.cards]
    return profiles.adapt_profile(profile, machine.topology, devices, machine.isas)
