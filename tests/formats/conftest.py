from tests.volumes.servers import http, s3

__all__ = ["http", "s3"]
