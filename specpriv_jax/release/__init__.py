"""What leaves the client: selection, carriers, quantisers and codebooks."""
