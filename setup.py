"""Builds the C kernel. Without a compiler the install still works, on the slower plain-torch summaries."""

import os
from glob import glob

from setuptools import Extension, setup

SOURCES = "recorder/stats/csrc"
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
            optional=os.environ.get("NANANALYZE_REQUIRE_NATIVE") != "1",
        )
    ]
)
