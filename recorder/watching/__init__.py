"""`watch`: runs steps unrecorded, and rewinds a bad one to run it again under the recorder."""
