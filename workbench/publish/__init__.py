"""What `workbench figures` and `workbench post` write."""

__all__: list[str] = []
