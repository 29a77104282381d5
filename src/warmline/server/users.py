"""Who is calling. Sessions, stored responses and cache hits belong to a user's name."""

from collections.abc import Sequence
from dataclasses import dataclass
from hashlib import pbkdf2_hmac

from starlette.types import Scope

from warmline.server.failures import Failure
from warmline.storage.database import DEFAULT_USER


@dataclass(frozen=True)
class User:
    name: str
    is_admin: bool = False

    def require_admin(self, action: str) -> None:
        if not self.is_admin:
            raise Failure(403, f"only an admin may {action}, and {self.name!r} is not one")


OPERATOR = User(DEFAULT_USER, is_admin=True)  # every caller of a server that has no keys


def user_of(scope: Scope) -> User:
    user: User = scope.get("user", OPERATOR)
    return user


def users_of_keys(keys: Sequence[str]) -> dict[str, User]:
    """For keys with no names: the first is the default user's, and each other one is a user."""
    users = dict.fromkeys(keys[:1], OPERATOR)
    for key in keys[1:]:
        # Slow to compute, since the name appears in logs.
        digest = pbkdf2_hmac("sha256", key.encode(), b"warmline user", 50_000)
        users.setdefault(key, User(f"key-{digest.hex()[:12]}", is_admin=True))
    return users
