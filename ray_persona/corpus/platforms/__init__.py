"""The rules of each platform: how its records are recognised, unpacked, mapped and rejected."""
