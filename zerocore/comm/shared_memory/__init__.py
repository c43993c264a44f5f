"""The transport between ranks of one host: pipes for messages, shared memory for CPU buffers."""
