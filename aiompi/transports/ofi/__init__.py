"""The "ofi" netmod: libfabric's reliable-datagram endpoints, through ctypes.

`transport` implements the netmod table. It sends frames with `messages`, long payloads with
`large_messages` and RMA with `remote_memory`, and keeps an `oob` TCP connection beside each vc.
Below these are the posted `operations`, the `endpoint`, the choice among `providers`, and the
`library` with its `abi`.
"""
