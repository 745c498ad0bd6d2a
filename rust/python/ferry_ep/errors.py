"""Ferry's errors.

A group stays usable after an `ArgumentError` that every rank got, and after a `resume` that found
too little memory. Any other error ends the group, unless it was made with masking.
"""


class FerryError(RuntimeError):
    """The base class of all Ferry's errors."""


class ArgumentError(FerryError):
    """This rank refused a call. Its peers get a `PeerError`, unless they refused it too."""


class UnsupportedError(ArgumentError, NotImplementedError):
    """The call asks for something that Ferry does not do."""


class SetupError(FerryError):
    """The ranks could not form a group. `peer` is the rank at fault, if that is another."""

    peer: int | None = None


class DeviceError(FerryError):
    """The GPU or the operating system refused a request, such as one for memory."""


class CapacityError(FerryError):
    """More rows arrived than the caller had made room for."""


class LinkError(FerryError):
    """The link between two nodes failed."""


class MaskedError(FerryError):
    """The other ranks have gone on without this one."""


class PeerError(FerryError):
    """The rank `peer` has closed, died, failed or refused the call."""

    peer: int


class PeerTimeoutError(PeerError):
    """The rank `peer` held up the call until the timeout."""


class MismatchError(PeerError):
    """The rank `peer` made a different call, or the same call with different shapes."""
