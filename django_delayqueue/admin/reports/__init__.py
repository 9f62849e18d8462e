"""The pages that sum things up."""
