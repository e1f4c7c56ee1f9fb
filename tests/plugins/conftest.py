from tests.kernels import bench, empty_cache, gpu_bench

__all__ = ["bench", "empty_cache", "gpu_bench"]
