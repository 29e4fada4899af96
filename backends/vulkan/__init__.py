"""The compiler: from an Edge graph to SPIR-V, plans and weights."""
