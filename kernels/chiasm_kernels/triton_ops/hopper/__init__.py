"""Kernels for Hopper alone, in Gluon: the layer of Triton in which a program's warps have roles.

Some warps load with the TMA while others multiply. Triton's interpreter cannot run them.
"""
