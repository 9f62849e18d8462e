"""An app written against the release. The tests copy it into a project, and it never changes."""
