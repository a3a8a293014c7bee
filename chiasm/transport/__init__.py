"""How the services reach each other: gRPC, HTTP, TLS, addresses and the replica pool."""
