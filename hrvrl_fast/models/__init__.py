"""The networks, and their initialisation, serialisation, import and export."""
