"""Reasons for a missing value that diagnosis tells apart. Stored runs hold these exact words."""

FROZEN = "frozen: requires_grad is False"
NO_GRADIENT = "trainable, but no gradient reached it"
NOT_CALLED = "not called as a module in a pass that was trained on"
INCOMPLETE = "some of the parameters that it pools were not measured"
SHARED = "its parameters are shared with other blocks"
