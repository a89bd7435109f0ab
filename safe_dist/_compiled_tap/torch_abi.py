"""Write the compiler flags that torch's build demands to the file named on the command line.

Without them an extension has a pybind11 of its own, which knows none of torch's classes.
"""

import sys
from pathlib import Path

import torch


def flags() -> list[str]:
    found = [f"-D_GLIBCXX_USE_CXX11_ABI={int(torch.compiled_with_cxx11_abi())}"]
    # Newer releases leave these to pybind11.
    for name in ("COMPILER_TYPE", "STDLIB", "BUILD_ABI"):
        if (value := getattr(torch._C, f"_PYBIND11_{name}", None)) is not None:
            found.append(f'-DPYBIND11_{name}="{value}"')
    return found


if __name__ == "__main__":
    Path(sys.argv[1]).write_text("\n".join(flags()))
