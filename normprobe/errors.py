"""What normprobe raises and warns on purpose."""


class NormProbeError(Exception):
    """Bad input or an impossible request. The message names the cause and the way out."""


class NormProbeWarning(UserWarning):
    """Something a live run should know now, without training being stopped."""
