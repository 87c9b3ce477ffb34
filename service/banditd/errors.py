"""Domain errors. `web.responses` maps each to an HTTP status."""


class BanditdError(Exception):
    """The base class. The message names the cause, and is safe to show to the caller.

    `field` is the dotted path of the input field at fault, if there is one. It prefixes the message, and
    `cause` is the message without that prefix.

    `diagnostic` is for the operator only: a driver's message, a role, an address or a path. No response
    includes it, so the code that raises the error also logs it.
    """

    def __init__(
        self, message: str | None = None, *, field: str | None = None, diagnostic: str | None = None
    ) -> None:
        super().__init__(f"{field}: {message}" if field else message)
        self.field = field
        self.cause = message or ""
        self.diagnostic = diagnostic

    def format_for_operator(self) -> str:
        """Return the message with its diagnostic, for the log or the server's terminal."""
        return f"{self}: {self.diagnostic}" if self.diagnostic else str(self)


class MalformedRequestError(BanditdError):
    """The request cannot be parsed."""


class UnauthenticatedError(BanditdError):
    """The request has no valid key or signature."""


class ForbiddenError(BanditdError):
    """The key is valid, but may not perform this request."""


class NotFoundError(BanditdError):
    """The request names something that does not exist."""


class ConflictError(BanditdError):
    """The request is valid, but not in the current state of the stored data."""


class PreconditionFailedError(BanditdError):
    """The resource has changed since the version that the request names."""


class PayloadTooLargeError(BanditdError):
    """The request body exceeds a size limit."""


class RequestTimeoutError(BanditdError):
    """The request body did not arrive in time."""


class InvalidInputError(BanditdError):
    """The request was parsed, but one of its values is not accepted."""


class TooManyRequestsError(BanditdError):
    """The caller exceeded a rate or concurrency limit."""


class UnavailableError(BanditdError):
    """The request cannot be served now, and the caller should retry it.

    Whether a write took effect is unknown, which is why every write is idempotent.
    """


class UnreadableDefinitionError(UnavailableError):
    """A stored experiment or key has settings that this version does not know, and must not ignore."""


class ConfigurationError(BanditdError):
    """A setting of the service is wrong, so retrying will not help."""


class StoreAuthenticationError(UnavailableError, ConfigurationError):
    """A store rejects the service's credentials. This is fatal at start-up, and an outage afterwards."""
