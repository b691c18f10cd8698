def on_disk(folder):
    """The bytes of all its files."""
    return b"".join(path.read_bytes() for path in folder.rglob("*") if path.is_file())
