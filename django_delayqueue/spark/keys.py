"""Keys that are made of several columns, or have a prefix."""

from string import Formatter

from ..exceptions import InvalidArgument


class KeyTemplate:
    """Such as "spring/{shop}/{customer}"."""

    def __init__(self, text: str) -> None:
        try:
            parsed = list(Formatter().parse(text))
        except ValueError as error:
            raise InvalidArgument(f"The key's template {text!r} cannot be read: {error}.") from None
        self.parts = [(literal, column) for literal, column, _, _ in parsed]
        """Each text, and the column that follows it if one does."""
        self.columns = [column for _, column in self.parts if column is not None]
        has_formats = any(spec or conversion for _, _, spec, conversion in parsed)
        if not self.columns or not all(self.columns) or has_formats:
            raise InvalidArgument(
                f"The key's template {text!r} has to name columns in braces, and nothing else "
                "there, as in 'spring/{shop}/{customer}'."
            )
