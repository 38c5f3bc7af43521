"""What any reader of server-sent events leaves out."""

import re


def without_comments(text):
    """A slow machine can keep any stream waiting for long enough to get one."""
    return re.sub(r"^: keep-alive\n\n?", "", text, flags=re.MULTILINE)
