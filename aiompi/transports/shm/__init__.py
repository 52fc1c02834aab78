"""The "shm" transport, for ranks on one Linux host. It needs the C leaf."""
