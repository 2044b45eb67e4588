"""What everything else stands on: type aliases, pytrees, display and the use of JAX's internals."""
