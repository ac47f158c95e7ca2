"""Images: decoding, fundus framing, masks and tiling."""
