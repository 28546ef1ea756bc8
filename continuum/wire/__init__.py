"""The providers' formats as plain JSON: a stream into a whole response, and back. No I/O."""
