"""Internal: the platform, vendor imports, pool memory, copies, checksums and collectives."""
