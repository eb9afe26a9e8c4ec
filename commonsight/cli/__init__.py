"""The command line. It exits with 0 on success, 1 if a run fails, 2 on bad usage, and 130 on Ctrl-C."""

import logging
import sys
from collections.abc import Sequence

import click

from commonsight.base.terminal import escape_controls, escape_log_record, format_traceback
from commonsight.cli.commands import commands
from commonsight.errors import CommonsightError, UsageError

EXIT_FAILURE = 1
EXIT_USAGE = 2
EXIT_INTERRUPTED = 130


def main(arguments: Sequence[str] | None = None) -> int:
    """Run the command in `arguments` and return its exit status. An expected error prints one line."""
    if logging.lastResort:  # the handler that prints every library's warnings
        logging.lastResort.addFilter(escape_log_record)
    try:
        return commands.main(arguments, prog_name="commonsight", standalone_mode=False) or 0
    except click.exceptions.NoArgsIsHelpError as error:
        error.show()
        return EXIT_USAGE
    except click.UsageError as error:
        command = error.ctx.command_path if error.ctx else "commonsight"
        return _report_error(f"error: {error.format_message()} (see `{command} --help`)", EXIT_USAGE)
    except click.Abort, KeyboardInterrupt:
        return _report_error("interrupted", EXIT_INTERRUPTED)
    except CommonsightError as error:
        return _report_error(f"error: {error}", EXIT_USAGE if isinstance(error, UsageError) else EXIT_FAILURE)
    except OSError as error:
        path_suffix = f": {error.filename2 or error.filename}" if error.filename else ""
        return _report_error(f"error: {error.strerror or error}{path_suffix}", EXIT_FAILURE)
    except MemoryError:
        return _report_error("error: out of memory; try fewer --workers", EXIT_FAILURE)
    except Exception as error:
        print(format_traceback(error), file=sys.stderr)
        return EXIT_FAILURE


def _report_error(message: str, exit_status: int) -> int:
    """Print `message` as one line on standard error, and return `exit_status`."""
    print("commonsight:", escape_controls(" ".join(message.split())), file=sys.stderr)
    return exit_status
