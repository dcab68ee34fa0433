import numpy as np
import pytest

from blockpredict.storage import folder
from blockpredict.storage.kvstores import storage_context
from tests.volumes.files import noise, opened, refusal_of, write_zarr

DATA = noise((3, 20, 30))


@pytest.fixture
def service(http, monkeypatch):
    """An S3 service that answers signed requests with `signed`, while the shell has keys."""
    for name in ("AWS_ENDPOINT_URL", "AWS_EC2_METADATA_SERVICE_ENDPOINT"):
        monkeypatch.setenv(name, http.url)
    for name in ("AWS_ACCESS_KEY_ID", "AWS_SECRET_ACCESS_KEY"):
        monkeypatch.setenv(name, "other")

    class Handler(http.RequestHandlerClass):
        def do_GET(self):
            if "Authorization" in self.headers:
                self.send_error(http.signed)
            else:
                super().do_GET()

        def end_headers(self):
            self.send_header("ETag", '"1"')
            super().end_headers()

    http.RequestHandlerClass, http.signed = Handler, 403
    write_zarr(http.root / "bucket", DATA, {"resolution": [40, 4, 4]})
    return http


@pytest.mark.parametrize(("signed", "absent"), [(403, 404), (403, 403), (400, 404)])
def test_a_public_input_is_read_despite_foreign_keys(service, signed, absent):
    service.signed, service.absent = signed, absent
    with opened("s3://bucket/data.zarr/raw") as volume:
        assert volume.info.voxel_size == (40, 4, 4)
        assert np.array_equal(volume.read(volume.roi)[0], DATA)


def test_a_private_input_is_still_denied(service):
    service.fault = lambda path, attempt: 403
    assert "access is denied" in refusal_of("s3://bucket/data.zarr/raw")


def test_an_output_keeps_the_keys(service, monkeypatch):

    monkeypatch.setattr(folder, "writing_context", storage_context)  # not the process's own
    with pytest.raises(ValueError, match="PERMISSION_DENIED"):
        folder.Folder("s3://bucket/data.zarr/raw").zarr_metadata()
