"""A local Ray that serves two replicas on the given port until its input closes. Run by test_ray.py."""

import sys

import ray
from ray import serve

from mamba3_runtime.ray_serve import build_app


def keep_grpc_on_loopback():
    """Each Serve replica opens a gRPC port on every interface, and Ray has no setting for it."""
    from grpc.aio._server import Server

    add = Server.add_insecure_port
    Server.add_insecure_port = lambda self, address: add(self, address.replace("[::]", "127.0.0.1"))


bundle, name, port, folder = sys.argv[1:]
ray.init(
    address="local",
    num_cpus=2,
    num_gpus=0,
    resources={"TPU": 0},
    include_dashboard=False,
    object_store_memory=80 << 20,
    runtime_env={"worker_process_setup_hook": keep_grpc_on_loopback},
    _temp_dir=folder,
)
try:
    serve.start(http_options={"host": "127.0.0.1", "port": int(port)})
    serve.run(build_app(bundle, name=name, replicas=2, device="cpu", max_streams=4, chat_template="chatml"))
    print("serving", flush=True)
    sys.stdin.read()
finally:
    ray.shutdown()
