"""GPU schedules: each kind of kernel written for workgroups of threads, once for CUDA, HIP and WebGPU."""
