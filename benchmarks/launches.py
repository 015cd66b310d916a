"""Records the GPU tests' launches, as a plugin of pytest; as a script, makes them again.

`card.py` runs the script under NVIDIA's sanitizer. In XLA's process that would miss stray accesses,
since arrays there share their allocations, and its version 2025.3 crashes.
"""

import hashlib
import math
import os
import pickle
import sys
import threading
from pathlib import Path

import numpy as np

from jaxrl_tabular.compiler.launch import cuda

FOLDER = Path(os.environ["RECORDED_LAUNCHES"])
REPEATS = 4  # The runs go on from where the last launch left them.


def pytest_configure():
    from jaxrl_tabular.compiler.launch import gpu

    sizes, address_of, launch = {}, gpu._address, cuda.Stream.launch

    def noted(buffer):
        sizes[address := address_of(buffer)] = math.prod(buffer.shape) * buffer.dtype.itemsize
        return address

    def recorded(stream, ptx, grid, count, addresses):
        lengths = [sizes[address] for address in addresses]
        path = FOLDER / hashlib.sha256(f"{ptx}{grid}{lengths}".encode()).hexdigest()
        if not path.exists():
            arrays = [np.empty(length, np.uint8) for length in lengths]
            pairs = zip(arrays, addresses, strict=True)
            stream.copy((x.ctypes.data, address, x.size) for x, address in pairs)
            (draft := FOLDER / f"{threading.get_native_id()}.draft").write_bytes(
                pickle.dumps((ptx, grid, count, arrays))
            )
            draft.replace(path)
        launch(stream, ptx, grid, count, addresses)

    gpu._address, cuda.Stream.launch = noted, recorded


def replay(stream, ptx, grid, count, arrays):
    addresses = [int(cuda._call("cuMemAlloc", max(x.size, 1))) for x in arrays]
    stream.copy((at, x.ctypes.data, x.size) for x, at in zip(arrays, addresses, strict=True))
    for _ in range(REPEATS):
        stream.launch(ptx, grid, count, addresses)
    for address in addresses:
        cuda._call("cuMemFree", address)


if __name__ == "__main__":
    cuda._call("cuInit", 0)
    context = cuda._call("cuDevicePrimaryCtxRetain", cuda._call("cuDeviceGet", 0))
    cuda._call("cuCtxSetCurrent", context)
    stream = cuda.Stream(cuda._call("cuStreamCreate", 0))
    if not (paths := [path for path in FOLDER.iterdir() if not path.suffix]):
        sys.exit("the tests recorded no launch")
    for path in paths:
        replay(stream, *pickle.loads(path.read_bytes()))
    print(f"Made {len(paths)} distinct launches again")
