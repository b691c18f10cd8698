"""The decoder in OpenVINO, with its PagedAttention operation."""
