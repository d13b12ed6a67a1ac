"""Starts etcd and Ray, and places the controller and the nodes as actors."""
