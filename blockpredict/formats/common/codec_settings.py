"""Reducing compression settings to those that decoding needs.

Writers add their own, such as `nthreads` and `checksum`, and tensorstore refuses any that it does
not know. These streams describe themselves, so a setting for encoding can't change a voxel.
"""

from typing import Any

from blockpredict.errors import VolumeError

_ZARR_2: dict[str, dict[str, Any]] = {
    "blosc": {"cname": "lz4", "clevel": 5, "shuffle": 0, "blocksize": 0},
    **{name: {"level": 1} for name in ("zstd", "zlib", "bz2")},
}
_ZARR_3 = {
    "blosc": ("cname", "clevel", "shuffle", "typesize", "blocksize"),
    "zstd": ("level", "checksum"),
    "gzip": ("level",),
}


def n5_compression(compression: dict[str, Any]) -> dict[str, Any]:
    kind = compression["type"]
    if kind == "blosc":
        return {"type": kind, **_ZARR_2["blosc"]}
    if kind == "gzip":
        return {"type": kind, "useZlib": bool(compression.get("useZlib"))}
    if kind in ("raw", "bzip2", "xz", "zstd"):
        return {"type": kind}
    raise VolumeError(
        f"is compressed with `{kind}`, which can't be decoded. "
        "Convert it to gzip, bzip2, xz, blosc or zstd."
    )


def zarr_2_compressor(compressor: dict[str, Any] | None) -> dict[str, Any] | None:
    if compressor and (settings := _ZARR_2.get(compressor["id"])):
        return {"id": compressor["id"], **settings}
    return compressor


def zarr_3_codecs(codecs: list[Any]) -> list[Any]:
    return [_zarr_3_codec(codec) if isinstance(codec, dict) else codec for codec in codecs]


def _zarr_3_codec(codec: dict[str, Any]) -> dict[str, Any]:
    settings = codec.get("configuration") or {}
    if codec["name"] == "sharding_indexed":
        return codec | {"configuration": settings | {"codecs": zarr_3_codecs(settings["codecs"])}}
    if settings and (known := _ZARR_3.get(codec["name"])):
        return codec | {"configuration": {key: settings[key] for key in settings if key in known}}
    return codec
