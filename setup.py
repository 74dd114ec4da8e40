"""The one C file. It is optional: without a compiler, threads and NumPy do its job."""

from setuptools import Extension, setup

setup(
    ext_modules=[
        Extension("hetmem._transfer._hostcopy", ["hetmem/_transfer/_hostcopy.c"], optional=True)
    ]
)
