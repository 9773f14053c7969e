"""`numadeck profiles`."""

import sys
from pathlib import Path
from typing import Annotated

import typer

from numadeck.cli.exits import UsageError
from numadeck.cli.flags import AsJson, GivenSettings
from numadeck.cli.output import print_facts, print_json, print_table
from numadeck.settings import Settings
from numadeck.settings.parser import parse_settings
from numadeck.settings.paths import with_whole_paths


def profiles(
    given: GivenSettings,
    action: Annotated[str, typer.Argument(help="list, show, save or delete.")] = "list",
    name: Annotated[str | None, typer.Argument(help="The profile.")] = None,
    model: Annotated[str | None, typer.Argument(help="For save: the model.")] = None,
    as_json: AsJson = False,
) -> None:
    """List, show, save or delete named settings. Other commands take them as --profile NAME."""
    from numadeck.records.profiles import delete_profile

    action = action.strip().lower()
    if given and action != "save":
        raise UsageError(f"`profiles {action}` takes no settings.", "Use `profiles save NAME`.")
    if action == "list" and name is None:
        _list(as_json)
    elif action == "show" and name is not None:
        _show(name, as_json)
    elif action == "save" and name is not None:
        print(f"Saved {save_here(name, parse_settings(given))}.", file=sys.stderr)
        _show(name, as_json)
    elif action == "delete" and name is not None:
        delete_profile(name)
        print(f"Deleted {name}.", file=sys.stderr)
        if as_json:
            print_json({"deleted": name})
    else:
        raise UsageError("Give list, or one of show, save and delete with a profile's name.")


def save_here(name: str, settings: Settings) -> Path:
    """Saves a profile of this machine, which then works from any folder."""
    from numadeck.hardware.topology import read_topology
    from numadeck.protocol.runs import describe_machine
    from numadeck.records.profiles import save_profile

    return save_profile(name, with_whole_paths(settings), describe_machine(read_topology()))


def _list(as_json: bool) -> None:
    from numadeck.records.profiles import list_profiles, spell_settings

    entries = list_profiles()
    if as_json:
        listed = [
            {
                "name": entry.name,
                "path": entry.path,
                "machine": entry.profile and entry.profile.machine,
                "settings": entry.profile and spell_settings(entry.profile.settings),
                "problem": entry.problem or None,
            }
            for entry in entries
        ]
        print_json({"profiles": listed})
        return
    if not entries:
        print("No profiles are saved. `numadeck profiles save NAME MODEL` saves one.")
    rows = []
    for entry in entries:
        values = spell_settings(entry.profile.settings) if entry.profile else {}
        model = values.pop("model", "")
        summary = ", ".join(f"{key} {value}" for key, value in values.items())
        rows.append((entry.name, model, entry.problem or summary))
    print_table("Profiles", ("Name", "Model", "Settings"), rows)


def _show(name: str, as_json: bool) -> None:
    from numadeck.records.local_profiles import adapt_to_this_machine
    from numadeck.records.profiles import load_profile, spell_settings

    profile = load_profile(name)
    values, notes = spell_settings(profile.settings), adapt_to_this_machine(profile)[1]
    if as_json:
        facts = {"name": profile.name, "machine": profile.machine}
        print_json({**facts, "settings": values, "notes": notes})
        return
    print_facts(profile.name, {**values, "saved on": profile.machine})
    for note in notes:
        print(note)
