"""Plain values and the small vocabularies that every layer shares. Nothing here knows a tensor."""
