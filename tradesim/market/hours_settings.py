"""The settings that say when a market trades. This imports nothing heavy, since `--help` reads it."""

import re
from typing import Any

from pydantic import Field, field_validator, model_validator

from tradesim.config import Settings
from tradesim.market.settings import find_zone

_SESSION = re.compile(r"(\d\d?):([0-5]\d) ?[-–] ?(\d\d?):([0-5]\d)(?: (\S+))?")


class HoursSettings(Settings):
    session: str | None = Field(
        default=None, description="The local hours that are traded, such as 09:30-16:00. A zone may follow a space."
    )
    calendar: str | None = Field(
        default=None, description="An exchange's days and hours, by its name in exchange_calendars, such as XNYS."
    )

    @model_validator(mode="before")
    @classmethod
    def _keeps_its_zone(cls, given: dict[str, Any]) -> dict[str, Any]:
        """So that a saved policy trades the same hours, however its next bars are read."""
        hours, zone = _SESSION.fullmatch(str(given.get("session")).strip()), str(given.get("timezone")).replace(" ", "")
        return given | {"session": f"{hours[0]} {zone}"} if hours and not hours[5] and find_zone(zone) else given

    @field_validator("session")
    @classmethod
    def _two_times(cls, given: str | None) -> str | None:
        if given is not None:
            read_session(given)
        return given

    @property
    def has_hours(self) -> bool:
        return bool(self.session or self.calendar)


def read_session(text: str) -> tuple[int, int, str | None]:
    """The minutes after a midnight at which it opens and ends, which may be on the next day, and any zone."""
    if not (hours := _SESSION.fullmatch(text.strip())):
        raise ValueError("write the hours as 09:30-16:00, on a 24-hour clock")
    opens, ends = (60 * int(hours[at]) + int(hours[at + 1]) for at in (1, 3))
    if opens >= 24 * 60 or ends > 24 * 60:
        raise ValueError("a day ends at 24:00. Hours that span midnight are written as 18:00-05:00")
    if hours[5] and not find_zone(hours[5]):
        raise ValueError(f"there is no time zone {hours[5]!r}; give a name like America/New_York")
    return opens, ends + 24 * 60 * (ends <= opens), hours[5]
