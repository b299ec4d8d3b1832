"""Internal: platform detection and defaults, vendor imports, pool memory, copies and checksums."""
