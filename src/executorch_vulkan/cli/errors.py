"""How a command fails."""

SUCCESS = 0
FAILURE = 1  # the model, the device or the export failed
BAD_USAGE = 2  # the arguments, or the files that they name, are wrong; argparse uses the same code


class CommandError(Exception):
    """A failure to report in one message, without a traceback."""

    exit_code = FAILURE


class UsageError(CommandError):
    exit_code = BAD_USAGE
