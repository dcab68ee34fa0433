"""Local folders and URLs as tensorstore key-value stores."""

import os
from typing import Any

import tensorstore as ts

from blockpredict.errors import VolumeError
from blockpredict.storage.aws_config import s3_endpoint
from blockpredict.storage.locations import is_url

# About 20 s in all. tensorstore's default would spend 15 minutes on a mistyped host.
_BACK_OFF = {"max_retries": 8, "initial_delay": "0.1s", "max_delay": "8s"}
RETRIES = {f"{service}_request_retries": _BACK_OFF for service in ("http", "s3", "gcs")}


def storage_context(cache_bytes: int = 0, **resources: Any) -> ts.Context:
    """Create a tensorstore context that retries transient errors, with extra `resources`."""
    if os.environ.get("AWS_ACCESS_KEY_ID"):
        # They come first anyway, and the full search logs an error for each file that is missing.
        resources = {"aws_credentials": {"type": "environment"}, **resources}
    return ts.Context({**RETRIES, "cache_pool": {"total_bytes_limit": cache_bytes}, **resources})


def kvstore_spec(location: str) -> dict[str, Any]:
    """Return the spec of the key-value store whose keys are the files below a folder or URL."""
    folder = location.rstrip("/") + "/"
    if not is_url(location):
        return {"driver": "file", "path": folder}
    scheme, _, rest = folder.partition("://")
    bucket, _, path = rest.partition("/")
    if scheme in ("http", "https"):
        address, mark, query = location.partition("?")
        return dict(ts.KvStore.Spec(address.rstrip("/") + "/" + mark + query).to_json())
    if scheme == "gs":
        return {"driver": "gcs", "bucket": bucket, "path": path}
    if scheme == "s3":
        return {"driver": "s3", "bucket": bucket, "path": path, **s3_endpoint()}
    raise VolumeError(f"{scheme}:// is not supported. Use a local path, s3://, gs:// or https://.")
