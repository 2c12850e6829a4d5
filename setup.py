"""Builds the C kernel and the capture's C twins. Without a compiler the install still works, but records slowly."""

import os
from glob import glob

from setuptools import Extension, setup

SOURCES = "recorder/stats/csrc"
TWINS = "recorder/capture/fastpath/csrc"
OPTIONAL = os.environ.get("NANANALYZE_REQUIRE_NATIVE") != "1"
# These override what Python was built with: -ffast-math would hide nan and inf, and -fwrapv keeps loops scalar.
OPTIMIZATION = ["-O3", "-fno-fast-math", "-fno-math-errno", "-fno-wrapv"]

setup(
    ext_modules=[
        Extension(
            "recorder.stats._kernel",
            sources=sorted(glob(f"{SOURCES}/*.c")),
            depends=sorted(glob(f"{SOURCES}/*.h")),
            extra_compile_args=[*OPTIMIZATION, "-g0", "-fvisibility=hidden", "-pthread"],
            extra_link_args=["-pthread"],
            libraries=["m"],
            optional=OPTIONAL,
        ),
        Extension(
            "recorder.capture.fastpath._twins",
            sources=sorted(glob(f"{TWINS}/*.c")),
            depends=sorted(glob(f"{TWINS}/*.h") + glob(f"{SOURCES}/*.h")),
            extra_compile_args=["-O2", "-fno-fast-math", "-g0", "-fvisibility=hidden"],
            libraries=["m"],
            optional=OPTIONAL,
        ),
    ]
)
