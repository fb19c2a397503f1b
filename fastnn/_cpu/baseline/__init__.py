"""The kernels, built for every CPU of the platform: SSE2 on x86-64, NEON on ARM."""
