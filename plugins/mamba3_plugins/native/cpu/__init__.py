"""Our operators for ONNX Runtime on a CPU: their C++ source, its building, and the graph that uses them."""
