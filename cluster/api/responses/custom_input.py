"""Takes a custom tool's input out of the JSON arguments in which a parser delivers it."""

import json
import re

from seriatim.cluster.text.messages import INPUT_KEY

_OPENING = re.compile(rf'\s*\{{\s*"{INPUT_KEY}"\s*:\s*"')
_HEX = "[0-9a-fA-F]"
_WHOLE_CHARACTERS = re.compile(
    rf'(?:[^"\\]+|\\["\\/bfnrt]|\\u[dD][89abAB]{_HEX}{{2}}\\u[dD][c-fC-F]{_HEX}{{2}}'
    rf"|\\u(?![dD][89a-fA-F]){_HEX}{{4}})*+"
)


class CustomInput:
    """Decodes one call's input as it arrives. The reply's grammar allows it no other argument."""

    def __init__(self) -> None:
        self._unread = ""
        self._has_begun = False

    def feed(self, arguments: str) -> str:
        self._unread += arguments
        if not self._has_begun and (opening := _OPENING.match(self._unread)):
            self._unread = self._unread[opening.end() :]
            self._has_begun = True
        if not self._has_begun or not (found := _WHOLE_CHARACTERS.match(self._unread)):
            return ""
        self._unread = self._unread[found.end() :]
        return str(json.loads(f'"{found[0]}"', strict=False))
