"""Translation of the Python parameters that the library's messages name into flags."""

import re
from argparse import Namespace

_IRREGULAR_FLAGS = {"unit": "--units", "image_sizes": "--image-size", "settings": "--set"}


def insert_flags(message: str, arguments: Namespace) -> str:
    """Replace each `name` or `name=value` in backticks by the command's flag, if it has one."""

    def format_flag(match: re.Match[str]) -> str:
        if match["name"] not in vars(arguments) | _IRREGULAR_FLAGS:
            return match.group()
        flag = _IRREGULAR_FLAGS.get(match["name"], "--" + match["name"].replace("_", "-"))
        return f"{flag} {match['value']}" if match["value"] else flag

    return re.sub(r"`(?P<name>\w+)(='?(?P<value>[^`']+)'?)?`", format_flag, message)
