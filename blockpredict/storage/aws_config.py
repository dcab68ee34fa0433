"""The S3 endpoint and region, from the places where AWS's own tools look for them."""

import configparser
import os
from collections.abc import Mapping
from pathlib import Path

from blockpredict.errors import VolumeError


def s3_endpoint() -> dict[str, str]:
    """Return tensorstore's `endpoint` and `aws_region` for a custom S3 service, or {} for AWS."""
    config = _config_file()
    name = _variable("AWS_PROFILE", "AWS_DEFAULT_PROFILE") or "default"
    profile = config.get(f"profile {name}") or (config.get(name, {}) if name == "default" else {})
    ignored = _variable("AWS_IGNORE_CONFIGURED_ENDPOINT_URLS") or profile.get(
        "ignore_configured_endpoint_urls", ""
    )
    endpoint = (
        _variable("AWS_ENDPOINT_URL_S3", "AWS_ENDPOINT_URL")
        or _s3_endpoint_in(config.get(f"services {profile.get('services')}", {}))
        or _s3_endpoint_in(profile)  # where awscli-plugin-endpoint keeps it
        or profile.get("endpoint_url")
    )
    if not endpoint or ignored.lower() == "true":
        return {}
    region = _variable("AWS_REGION", "AWS_DEFAULT_REGION") or profile.get("region") or "us-east-1"
    return {"endpoint": endpoint.rstrip("/"), "aws_region": region}


def _variable(*names: str) -> str | None:
    return next(filter(None, map(os.environ.get, names)), None)


def _config_file() -> dict[str, dict[str, str]]:
    path = Path(_variable("AWS_CONFIG_FILE") or "~/.aws/config").expanduser()
    parser = configparser.RawConfigParser(strict=False)
    try:
        parser.read(path, encoding="utf-8-sig")
    except (configparser.Error, UnicodeError) as error:
        # The parser's message quotes the line, which may hold a secret.
        raise VolumeError(
            f"{path} is not a valid AWS config file ({type(error).__name__}). Fix it."
        ) from None
    return {" ".join(name.replace('"', "").split()): dict(parser[name]) for name in parser}


def _s3_endpoint_in(section: Mapping[str, str]) -> str | None:
    """Return the `endpoint_url` from the indented lines below `s3 =`, if there is one."""
    settings = (line.partition("=") for line in section.get("s3", "").splitlines())
    return next((url.strip() for key, _, url in settings if key.strip() == "endpoint_url"), None)
