"""Text that comes from a model's file or from a user."""


def printable(text: str) -> str:
    """Control characters, and others that would move or hide text, as escapes."""
    if text.isprintable():
        return text
    return "".join(c if c.isprintable() else c.encode("unicode_escape").decode() for c in text)
