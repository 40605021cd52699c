"""The `hybridsde` command."""
