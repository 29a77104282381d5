"""The release number, which a test holds equal to the one in pyproject.toml."""

VERSION = "0.1.0"
