"""The errors of reading a CSV file."""


class CsvInputError(ValueError):
    """The file is invalid. The message gives the cause and, where it applies, the row and column."""


class MissingColumnError(CsvInputError):
    """The header lacks a required column, or has several that could be it."""
