"""What several packages share. Nothing here imports another part of sgl-eagle."""
