"""Builds the C kernel. Without a compiler the install still works, on the slower plain-torch summaries."""

import os
from glob import glob

from setuptools import Extension, setup

SOURCES = "recorder/stats/csrc"

setup(
    ext_modules=[
        Extension(
            "recorder.stats._kernel",
            sources=sorted(glob(f"{SOURCES}/*.c")),
            depends=sorted(glob(f"{SOURCES}/*.h")),
            # The kernel looks for nan and inf, so it must not inherit -ffast-math from CFLAGS.
            extra_compile_args=["-O3", "-g0", "-fno-fast-math", "-fno-math-errno", "-fvisibility=hidden", "-pthread"],
            extra_link_args=["-pthread"],
            libraries=["m"],
            optional=os.environ.get("NANANALYZE_REQUIRE_NATIVE") != "1",
        )
    ]
)
