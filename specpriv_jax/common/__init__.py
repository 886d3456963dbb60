"""Small parts that every layer uses: messages, files, figures of merit and registries."""
