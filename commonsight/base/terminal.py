"""Keeping control characters in file names, class names and error messages away from the terminal."""

import logging
import re
import traceback

# C0 and C1 controls, line separators, bidirectional overrides, lone surrogates (which are written as raw
# bytes) and the two noncharacters that XML forbids. Other invisible characters, such as the narrow space in
# macOS screenshot names, are harmless.
CONTROL_CHARACTER = re.compile("[\x00-\x1f\x7f-\x9f\u2028-\u202e\u2066-\u2069\ud800-\udfff\ufffe\uffff]")


def escape_controls(text: str) -> str:
    """Return `text` with each control character replaced by its Python escape sequence, such as `\\x1b`."""
    return CONTROL_CHARACTER.sub(lambda match: ascii(match[0])[1:-1], text)


def format_traceback(error: BaseException) -> str:
    """Return the traceback of `error` with every control character but the newline escaped."""
    lines = "".join(traceback.format_exception(error)).rstrip("\n").split("\n")
    return "\n".join(map(escape_controls, lines))


def escape_log_record(record: logging.LogRecord) -> bool:
    """Escape the message and the traceback of `record` in place. As a logging filter, it drops nothing."""
    record.msg = escape_controls(record.getMessage())
    record.args = None
    if record.exc_info and record.exc_info[1]:
        record.exc_text = format_traceback(record.exc_info[1])
    return True
