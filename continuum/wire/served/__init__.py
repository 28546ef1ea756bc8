"""Each API's requests as calls of the session's own models, and their replies in its shapes."""
