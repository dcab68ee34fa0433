"""Writers of CZI, ND2 and LIF files, for data that ends in t, c, z, y, x. Each returns the path.

Only CZI has a public writer. The others are laid out here, and held to their libraries' reading.
"""

import struct
import zlib
from xml.etree import ElementTree

import numpy as np
from pylibCZIrw import czi


def _five_axes(data):
    return data.reshape((1,) * (5 - data.ndim) + data.shape)


def write_czi(folder, data, voxel_size=(0, 0, 0), tile=1000, compression=None, absent=()):
    """Write overlapping tiles, far from the origin, as a stage does."""
    data, path = _five_axes(data), folder / "data.czi"
    with czi.create_czi(str(path), exist_ok=True, compression_options=compression) as file:
        for t, c, z in np.ndindex(data.shape[:3]):
            for y in range(0, data.shape[3] * ((t, c, z) not in absent), tile):
                for x in range(0, data.shape[4], tile):
                    pixels = data[t, c, z, y : y + tile + 2, x : x + tile + 2]
                    file.write(pixels, (x - 5000, y + 70), {"T": t, "C": c, "Z": z})
        scales = zip(("scale_z", "scale_y", "scale_x"), voxel_size, strict=True)
        file.write_metadata(**{name: size * 1e-6 for name, size in scales})
    return path


def _variant(name, value):
    """Encode a value as ND2's metadata has it."""
    label = bytes([len(name) + 1]) + f"{name}\0".encode("utf-16-le")
    if isinstance(value, str):
        return b"\x08" + label + f"{value}\0".encode("utf-16-le")
    if not isinstance(value, dict | list):
        kind, code = {bool: (1, "<?"), int: (2, "<i"), float: (6, "<d")}[type(value)]
        return bytes([kind]) + label + struct.pack(code, value)
    items = value.items() if isinstance(value, dict) else [("", each) for each in value]
    body = b"".join(_variant(*item) for item in items)
    sizes = struct.pack("<IQ", len(value), 1 + len(label) + 12 + len(body))
    return b"\x0b" + label + sizes + body + bytes(8 * len(value))


def _nd2_experiment(loops, step):
    (axis, count), *inner = loops
    kind, settings = {
        "t": (1, {"dStart": 0.0, "dPeriod": 1.0, "dDuration": 1.0}),
        "p": (2, {"Points": [{"dPosName": f"well {n}"} for n in range(count)]}),
        "z": (4, {"dZStep": float(step)}),
        "?": (7, {}),
    }[axis]
    below = {"ppNextLevelEx": [_nd2_experiment(inner, step)]} if inner else {}
    return {"eType": kind, "uLoopPars": {"uiCount": count, **settings}, **below}


def write_nd2(folder, data, voxel_size=(0, 0, 0), loops="z", compressed=False, frames=None, rgb=0):
    """`data` has an axis for each of `loops`, and then y, x and, optionally, channels."""
    counts, (height, width) = data.shape[: len(loops)], data.shape[len(loops) :][:2]
    rows = data.reshape(int(np.prod(counts)), height, -1).view("uint8")
    rows = np.pad(rows, [(0, 0), (0, 0), (0, -rows.shape[2] % 4)])
    components = data.size // (len(rows) * height * width)
    attributes = {
        **{"uiWidth": width, "uiHeight": height, "uiWidthBytes": rows.shape[2]},
        **dict.fromkeys(("uiBpcInMemory", "uiBpcSignificant"), 8 * data.itemsize),
        **{"uiComp": components, "uiSequenceCount": len(rows), "eCompression": 2 - 2 * compressed},
    }
    each = 3 if rgb else 1
    plane = {"uiCompCount": each, "pFluorescentProbe": {"m_sName": "dye"}}
    planes = {f"a{n}": plane for n in range(components // each)}
    picture = {
        "bCalibrated": voxel_size[2] > 0,
        "dCalibration": float(voxel_size[2]),
        "sPicturePlanes": {"uiCount": len(planes), "sPlaneNew": planes},
    }
    chunks = {
        "ImageAttributesLV!": _variant("SLxImageAttributes", attributes),
        "ImageMetadataSeqLV|0!": _variant("SLxPictureMetadata", picture),
    }
    if loops:
        experiment = _nd2_experiment(list(zip(loops, counts, strict=True)), voxel_size[0])
        chunks["ImageMetadataLV!"] = _variant("SLxExperiment", experiment)
    for number, frame in enumerate(rows[:frames]):
        pixels = zlib.compress(frame.tobytes()) if compressed else frame.tobytes()
        chunks[f"ImageDataSeq|{number}!"] = bytes(8) + pixels  # after the frame's time

    def chunk(name, body, room=4072):
        return struct.pack("<IIQ", 0x0ABECEDA, room, len(body)) + name.ljust(room, b"\0") + body

    content = chunk(b"ND2 FILE SIGNATURE CHUNK NAME01!", b"Ver3.0".ljust(64, b"\0"), 32)
    index = b""
    for name, body in chunks.items():
        index += name.encode() + struct.pack("<QQ", len(content), len(body))
        content += chunk(name.encode(), body)
    index += b"ND2 CHUNK MAP SIGNATURE 0000001!" + struct.pack("<Q", len(content))
    (folder / "data.nd2").write_bytes(content + chunk(b"ND2 FILEMAP SIGNATURE NAME 0001!", index))
    return folder / "data.nd2"


def _lif_image(parent, number, data, axes, voxel_size, tags):
    def add(parent, path, **attributes):
        for name in path.split("/"):
            parent = ElementTree.SubElement(parent, name)
        parent.attrib.update({name: str(value) for name, value in attributes.items()})
        return parent

    element = add(parent, "Element", Name=f"Series{number}")
    add(element, "Memory", Size=data.nbytes, MemoryBlockID=f"MemBlock_{number}")
    description = add(element, "Data/Image/ImageDescription")
    channels, dimensions = add(description, "Channels"), add(description, "Dimensions")
    steps = dict(zip(axes, zip(data.shape, data.strides, strict=True), strict=True))
    count, stride = steps.pop("c", (1, 0))
    unused = dict.fromkeys(("NameOfMeasuredQuantity", "Unit", "LUTName", "IsLUTInverted"), "")
    unused |= dict.fromkeys(("DataType", "Min", "Max", "BitInc"), 0)
    for n in range(count):
        own = {"BytesInc": n * stride, "ChannelTag": tags[n] if tags else 0}
        add(channels, "ChannelDescription", Resolution=8 * data.itemsize, **own, **unused)
    for axis, (count, stride) in reversed(steps.items()):
        size = dict(zip("zyx", voxel_size, strict=True)).get(axis, 0) * 1e-6
        own = {"DimID": {"x": 1, "y": 2, "z": 3, "t": 4, "m": 10}[axis], "BytesInc": stride}
        own |= {"NumberOfElements": count, "Length": size * (count - 1), "Unit": "m"}
        add(dimensions, "DimensionDescription", Origin=0.01, BitInc=0, **own)


def write_lif(folder, *images, axes="zyx", voxel_size=(0, 0, 0), tags=()):
    """Each image is stored in the order of `axes`; m is the tile of a mosaic."""
    root = ElementTree.Element("LMSDataContainerHeader", Version="2")
    children = ElementTree.SubElement(ElementTree.SubElement(root, "Element", Name="a"), "Children")
    blocks = b""
    for number, data in enumerate(map(np.ascontiguousarray, images)):
        _lif_image(children, number, data, axes, voxel_size, tags)
        name = f"MemBlock_{number}"
        blocks += struct.pack("<IIBQBI", 0x70, 14 + 2 * len(name), 42, data.nbytes, 42, len(name))
        blocks += name.encode("utf-16-le") + data.tobytes()
    text = ElementTree.tostring(root, "unicode")
    header = struct.pack("<IIBI", 0x70, 5 + 2 * len(text), 42, len(text))
    (folder / "data.lif").write_bytes(header + text.encode("utf-16-le") + blocks)
    return folder / "data.lif"
