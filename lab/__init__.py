"""The GPU lab: what Mesa's compilers for real GPUs make of a program. Shaders compile, and nothing executes."""


class LabError(Exception):
    """The lab cannot do what was asked; the message says why."""
