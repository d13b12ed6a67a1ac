import os

# As `baton` does, before gRPC is imported: its fork handlers can crash a child that is about to be etcd.
os.environ.setdefault("GRPC_ENABLE_FORK_SUPPORT", "0")
