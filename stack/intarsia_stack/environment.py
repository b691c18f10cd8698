"""Settings as environment variables, which is how they reach child processes: a command line is public."""

import difflib
import os

from intarsia.settings import ENV_PREFIX, Settings

# A supervised child writes its fatal error to this file, so that a fault which all share is shown once.
FAILURE_FILE_VARIABLE = "_INTARSIA_FAILURE_FILE"


def variable_name(field: str) -> str:
    return ENV_PREFIX + field.upper()


def child_environment(settings: Settings) -> dict[str, str]:
    """This process's environment, changed so that a child loads exactly `settings`."""
    environment = {
        name: value for name, value in os.environ.items() if not name.upper().startswith(ENV_PREFIX)
    }
    for field, value in settings.model_dump(mode="json", exclude_unset=True, exclude_none=True).items():
        environment[variable_name(field)] = ",".join(value) if isinstance(value, list) else str(value)
    return environment


def misspelt_variables() -> list[str]:
    """A warning for each INTARSIA_ variable that is no setting."""
    fields = [field.upper() for field in Settings.model_fields]
    warnings = []
    for name in sorted(os.environ):
        field = name.upper().removeprefix(ENV_PREFIX)
        if name.upper().startswith(ENV_PREFIX) and field not in fields:
            close = difflib.get_close_matches(field, fields, n=1)
            hint = f"; did you mean {variable_name(close[0])}?" if close else ""
            warnings.append(f"{name} is not a setting and has no effect{hint}")
    return warnings
