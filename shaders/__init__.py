"""Hand-written GLSL. Each `.comp` file includes one generated file, `hooks.glsl`."""
