"""The "ofi" transport: libfabric's reliable-datagram endpoints, through ctypes."""
