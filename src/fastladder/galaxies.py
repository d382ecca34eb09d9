"""Canonical names of galaxies, and the hosts that the ladder treats specially."""

import re
import unicodedata
from functools import lru_cache

MILKY_WAY = "mw"
GROUND_BASED_HOSTS = (MILKY_WAY, "lmc", "smc")
# The Local Group, whose galaxies are near enough for crowding to select no stars.
LOCAL_HOSTS = (
    *GROUND_BASED_HOSTS,
    *("m31", "m32", "m33", "n147", "n185", "n205", "n3109", "n6822", "ic10", "ic1613", "wlm"),
    *("leoa", "leoi", "leoii", "leot", "sextansa", "sextansb", "ddo210", "ddo216", "sagdig"),
    *("aquarius", "phoenix", "pegdig", "lgs3"),
)
MAX_MESSIER_NUMBER = 110  # after the prefix "m", a higher number is Markarian's

_CATALOGUE_PREFIXES = frozendict(ngc="n", ugc="u", mrk="m", messier="m")
_CATALOGUE_NAME_PATTERN = re.compile(r"(ngc|ugc|mrk|messier|[num])[_-]?0*(\d+)([a-z]?)")
_NGC_BY_MESSIER = {
    **{31: 224, 32: 221, 33: 598, 49: 4472, 51: 5194, 58: 4579, 59: 4621, 60: 4649, 61: 4303},
    **{63: 5055, 64: 4826, 65: 3623, 66: 3627, 74: 628, 77: 1068, 81: 3031, 82: 3034, 83: 5236},
    **{84: 4374, 85: 4382, 86: 4406, 87: 4486, 88: 4501, 89: 4552, 90: 4569, 91: 4548, 94: 4736},
    **{95: 3351, 96: 3368, 98: 4192, 99: 4254, 100: 4321, 101: 5457, 104: 4594, 105: 3379},
    **{106: 4258, 108: 3556, 109: 3992, 110: 205},
}
_PREFERRED_MESSIER_NUMBERS = (31, 32, 33, 66, 81, 96, 101)  # in the distance scale's releases
_ALIASES = {
    **dict.fromkeys(("milkyway", "milky_way", "galaxy"), MILKY_WAY),
    **{f"n{_NGC_BY_MESSIER[number]}": f"m{number}" for number in _PREFERRED_MESSIER_NUMBERS},
    **{
        f"m{m}": f"n{ngc}"
        for m, ngc in _NGC_BY_MESSIER.items()
        if m not in _PREFERRED_MESSIER_NUMBERS
    },
}


def normalise_host_name(name: object) -> str:
    """Return the canonical name: ``NGC 4258``, ``N4258`` and ``M106`` all give ``n4258``."""
    return _normalise_cached(
        name.decode(errors="replace") if isinstance(name, bytes) else str(name)
    )


@lru_cache(maxsize=4096)
def _normalise_cached(name: str) -> str:
    text = "".join(unicodedata.normalize("NFKC", name).split()).lower()
    if match := _CATALOGUE_NAME_PATTERN.fullmatch(text):
        catalogue, number, letter = match.groups()
        # SH0ES writes Mrk 1337 as M1337, but Mrk 66 is not M66.
        if catalogue != "mrk" or int(number) > MAX_MESSIER_NUMBER:
            catalogue = _CATALOGUE_PREFIXES.get(catalogue, catalogue)
        text = catalogue + number + letter
    return _ALIASES.get(text, text)
