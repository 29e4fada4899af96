"""Expressions and accessors as GLSL, and GLSL as SPIR-V."""
