"""Membership in etcd, and gRPC channels between members."""
